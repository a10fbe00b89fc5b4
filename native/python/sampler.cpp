#include "python/sampler.h"

#include <utility>

#include "python/cached_memory.h"

namespace rankscope {
namespace {

constexpr int kMostThreads = 4096;  // also ends a walk that a torn list sent round in a circle
constexpr uint32_t kRepeatsOfAStall = 10;
constexpr uint64_t kRoundsOfCachedCode = 40;

struct SampleRecord {
  Tick start;
  Tick end;
  int64_t count;
  uint32_t thread;
  StackId stack;
  int32_t step;
  uint32_t padding;
};

// Where each thread is now. Unlike a sample, it is never overwritten by another thread's.
struct ThreadRecord {
  Tick since;
  uint32_t thread;  // 0 in a row that is free
  StackId stack;
};

// -1 if the thread is gone.
int64_t cpu_time_of(uint32_t thread) {
  const auto clock = static_cast<clockid_t>(~thread << 3 | 6);  // as pthread_getcpuclockid makes it
  timespec time;
  return clock_gettime(clock, &time) ? -1 : time.tv_sec * kSecond + time.tv_nsec;
}

// Where the C library keeps the kernel's id of a thread, from the address that is its handle.
size_t find_id_in_handle() {
  const auto handle = static_cast<uintptr_t>(PyThread_get_thread_ident());
  for (size_t offset = 0; offset < 1024; offset += sizeof(uintptr_t)) {
    if (static_cast<uint32_t>(read_pointer<GuardedMemory>(handle + offset)) == this_thread()) {
      return offset;
    }
  }
  return RANKSCOPE_ABSENT;
}

uint64_t hash_of(const RawStack& stack) {
  uint64_t hash = 1;
  for (size_t index = 0; index < stack.depth; ++index) hash = mix(hash, stack.frames[index].key);
  return hash;
}

}  // namespace

Sampler::Sampler(Recorder& owner)
    : recorder(owner),
      samples_(owner.file.ring({"samples", sizeof(SampleRecord), 1 << 15,
                                "start:tick,end:tick,count:i8,thread:u4,stack:stack,step:i4"})),
      threads_(owner.file.ring({"threads", sizeof(ThreadRecord), 1 << 10,
                                "since:tick,thread:u4,stack:stack", SectionKind::kKept})),
      interpreter_(PyInterpreterState_Main()),
      main_handle_(PyThread_get_thread_ident()),
      main_id_(this_thread()),
      id_in_handle_(kFrameLayout.thread_native_id == RANKSCOPE_ABSENT ? find_id_in_handle() : 0) {}

uintptr_t Sampler::first_thread() const {
  const size_t offset = kFrameLayout.interpreter_first_thread;
  // The call is one load, which is safe where the interpreter is static. 3.10 frees it at exit.
  return offset == RANKSCOPE_ABSENT
             ? reinterpret_cast<uintptr_t>(PyInterpreterState_ThreadHead(interpreter_))
             : read_pointer<GuardedMemory>(reinterpret_cast<uintptr_t>(interpreter_) + offset);
}

uint32_t Sampler::id_of(const char* thread_state) const {
  const FrameLayout& layout = kFrameLayout;
  const auto handle = field_at<unsigned long>(thread_state, layout.thread_handle);
  if (handle == main_handle_) return main_id_;  // a state keeps its thread's old id after a fork
  if (layout.thread_native_id != RANKSCOPE_ABSENT) {
    return field_at<unsigned long>(thread_state, layout.thread_native_id);
  }
  if (id_in_handle_ == RANKSCOPE_ABSENT) return (mix(0, handle) >> 37) | 1u << 27;  // made up
  return read_pointer<GuardedMemory>(handle + id_in_handle_);
}

void Sampler::sample_all() {
  const FrameLayout& layout = kFrameLayout;
  if (round_++ % kRoundsOfCachedCode == 0) CachedMemory::forget_code();
  uintptr_t address = first_thread();
  for (int count = 0; address && count < kMostThreads; ++count) {
    char buffer[sizeof(PyThreadState)];
    const char* state = GuardedMemory::view(address, sizeof buffer, buffer);
    if (!state) return;
    if (const uint32_t id = id_of(state)) sample(address, id, followed_[id]);
    address = field_at<uintptr_t>(state, layout.thread_next);
  }
  for (auto entry = followed_.begin(); entry != followed_.end();) {
    const bool gone = entry->second.round != round_;
    if (gone) release(entry->second);
    entry = gone ? followed_.erase(entry) : std::next(entry);
  }
}

void Sampler::forget_all() {
  for (auto& [id, thread] : followed_) release(thread);
  followed_.clear();
  CachedMemory::forget_code();
}

void Sampler::sample(uintptr_t thread_state, uint32_t id, Followed& thread) {
  thread.round = round_;
  const int64_t cpu_ns = cpu_time_of(id);
  // A thread that has not run since its last sample cannot have moved.
  const bool stands_still = cpu_ns >= 0 && cpu_ns == thread.cpu_ns && thread.stack;
  if (stands_still && thread.is_exact) return record(id, thread, false);
  // A verdict may quote where it stands, so that is read once without the cache.
  uint64_t hash;
  if (!(stands_still ? read_untorn<GuardedMemory>(thread_state, thread, hash)
                     : read_untorn<CachedMemory>(thread_state, thread, hash))) {
    return CachedMemory::forget_code();
  }
  thread.is_exact = stands_still;
  thread.cpu_ns = cpu_ns;
  if (!stack_.depth) return release(thread);
  thread.repeats = hash == thread.hash ? thread.repeats + 1 : 0;
  thread.hash = hash;
  const auto priority =
      thread.repeats >= kRepeatsOfAStall ? StackPriority::kEvidence : StackPriority::kSample;
  const StackId stack = intern_stack<GuardedMemory>(recorder, stack_, priority, names_);
  record(id, thread, std::exchange(thread.stack, stack) != stack);
}

// A running thread changes its frames as we read. Such a read seldom ends at the thread's own root.
template <class Memory>
bool Sampler::read_untorn(uintptr_t thread_state, Followed& thread, uint64_t& hash) {
  uint64_t earlier = 0;
  for (int attempt = 0; attempt < 3; ++attempt) {
    CachedMemory::begin_walk();
    if (!read_stack<Memory>(thread_state, stack_)) continue;
    hash = hash_of(stack_);
    const uint64_t root = stack_.depth ? stack_.frames[stack_.depth - 1].code : 0;
    if (root == thread.root || hash == earlier) {
      thread.root = root;
      return true;
    }
    earlier = hash;
  }
  return false;
}

void Sampler::record(uint32_t id, Followed& thread, bool changed) {
  const Tick time = now();
  auto* run = changed ? nullptr : samples_.find<SampleRecord>(thread.sample);
  if (run) {
    store_relaxed(run->end, time);
    store_relaxed(run->count, run->count + 1);
  } else {
    thread.sample =
        samples_.push(SampleRecord{time, time, 1, id, thread.stack, recorder.step(), 0});
  }
  if (thread.row && !changed) return;
  if (!thread.row && !free_rows_.empty()) {
    thread.row = free_rows_.back();
    free_rows_.pop_back();
  }
  if (!thread.row) thread.row = threads_.push(ThreadRecord{});
  if (auto* row = threads_.find<ThreadRecord>(thread.row)) {
    store_relaxed(row->since, time);
    store_release(row->stack, thread.stack);
    store_release(row->thread, id);
  }
}

void Sampler::release(Followed& thread) {
  if (auto* row = threads_.find<ThreadRecord>(thread.row)) {
    store_relaxed(row->thread, 0);
    free_rows_.push_back(thread.row);
  }
  thread.row = thread.sample = thread.stack = 0;
}

}  // namespace rankscope
