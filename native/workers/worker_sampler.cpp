#include "workers/worker_sampler.h"

#include <chrono>
#include <map>
#include <random>
#include <unordered_map>

#include "recorder/background_thread.h"
#include "workers/worker_memory.h"

namespace rankscope {
namespace {

// Workers take turns, so that the cost and the ring's reach do not depend on their number.
constexpr size_t kWorkersEachRound = 2;
constexpr int kMostSearchesForInterpreter = 100;
constexpr std::string_view kLoopFunction = "_worker_loop";

struct SampleRecord {
  Tick start;
  Tick end;
  int64_t count;
  int32_t pid;
  StackId stack;
  int32_t step;
  uint32_t padding;
};

// What the job's threads ask of the sampling thread.
struct Request {
  std::mutex mutex;
  std::vector<pid_t> pids;
  Recorder* recorder = nullptr;
  Ring* ring = nullptr;
  bool has_thread = false;
};

Request& request() {
  static Request* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { new (instance) Request; });  // the thread is gone there
    return new Request;
  }();
  return *instance;
}

class Worker {
 public:
  void sample(pid_t pid, Recorder& recorder, Ring& ring) {
    if (!shift_ && searches_++ < kMostSearchesForInterpreter) {
      shift_ = WorkerMemory::find_shift(pid);
    }
    if (!shift_) return;
    const WorkerMemory memory(pid, *shift_);
    const StackId stack = read_loop(memory) ? intern(recorder) : 0;
    if (!stack) return;
    auto* run = ring.find<SampleRecord>(latest_);
    if (run && run->stack == stack && run->step == recorder.step()) {
      store_relaxed(run->end, now());
      store_relaxed(run->count, run->count + 1);
    } else {
      latest_ = ring.push(SampleRecord{now(), now(), 1, pid, stack, recorder.step(), 0});
    }
  }

 private:
  // The frames from the worker's loop inwards. Those around it are its parent's, or its imports.
  // A read that the running worker has torn hardly ever reaches the loop.
  bool read_loop(const WorkerMemory& memory) {
    const uintptr_t thread = memory.main_thread_state();
    if (!thread || !read_stack<WorkerMemory>(thread, frames_)) return false;
    for (; frames_.depth; --frames_.depth) {
      const uintptr_t code = frames_.frames[frames_.depth - 1].code;
      if (!loop_code_ && name_of(code) == kLoopFunction) loop_code_ = code;
      if (code == loop_code_) return true;
    }
    return false;
  }

  std::string_view name_of(uintptr_t code) {
    const uintptr_t name = read_pointer<WorkerMemory>(code + offsetof(PyCodeObject, co_name));
    return read_name<WorkerMemory>(name, names_);
  }

  // Not through the recorder's cache of addresses, which the workers of each epoch would fill.
  StackId intern(Recorder& recorder) {
    StackId id = 0;
    for (size_t index = frames_.depth; index-- > 0;) {
      const RawFrame& frame = frames_.frames[index];
      StackId& inner = stacks_[mix(frame.key, id)];
      if (!inner) {
        inner = intern_frame<WorkerMemory>(recorder, id, frame, StackPriority::kSample, names_)
                    .value_or(0);
      }
      if (!inner) return 0;
      id = inner;
    }
    return id;
  }

  std::optional<uintptr_t> shift_;
  int searches_ = 0;
  uintptr_t loop_code_ = 0;
  RecordId latest_ = 0;
  std::unordered_map<uint64_t, StackId> stacks_;
  RawStack frames_;
  NameBuffer names_;
};

class WorkerSampler {
 public:
  // False once there are no workers.
  bool sample_round(Request& wanted) {
    if (!follow(wanted)) return false;
    if (recorder_ != Recorder::active() || load_relaxed(recorder_->header().exited_at)) return true;
    for (size_t count = 0; count < std::min(kWorkersEachRound, workers_.size()); ++count) {
      auto next = workers_.upper_bound(last_pid_);
      if (next == workers_.end()) next = workers_.begin();
      last_pid_ = next->first;
      next->second.sample(last_pid_, *recorder_, *ring_);
    }
    return true;
  }

 private:
  bool follow(Request& wanted) {
    std::lock_guard lock(wanted.mutex);
    if (wanted.recorder != recorder_) workers_.clear();
    recorder_ = wanted.recorder;
    ring_ = wanted.ring;
    std::map<pid_t, Worker> workers;
    for (const pid_t pid : wanted.pids) {
      workers.insert(workers_.extract(pid));
      workers.try_emplace(pid);
    }
    workers_.swap(workers);
    wanted.has_thread = !workers_.empty();
    return wanted.has_thread;
  }

  Recorder* recorder_ = nullptr;
  Ring* ring_ = nullptr;
  std::map<pid_t, Worker> workers_;
  pid_t last_pid_ = 0;
};

void sample_while_wanted() {
  // The jitter keeps the samples from locking on to batches of the same period.
  std::minstd_rand random(this_thread());
  std::uniform_int_distribution<int> pause_us(40'000, 60'000);
  WorkerSampler sampler;
  while (true) {
    std::this_thread::sleep_for(std::chrono::microseconds(pause_us(random)));
    try {
      if (!sampler.sample_round(request())) return;
    } catch (const std::bad_alloc&) {  // one round is lost, and the process must not abort for it
    }
  }
}

}  // namespace

bool sample_workers(const std::vector<pid_t>& pids) {
  Recorder* recorder = Recorder::active();
  Request& wanted = request();
  std::lock_guard lock(wanted.mutex);
  wanted.pids.clear();
  if (pids.empty() || !recorder) return true;
  if (!WorkerMemory::prepare()) return false;
  wanted.ring =
      &recorder->file.ring({"worker_samples", sizeof(SampleRecord), 1 << 14,
                            "start:tick,end:tick,count:i8,thread:i4,stack:stack,step:i4"});
  wanted.recorder = recorder;
  wanted.pids = pids;
  if (!wanted.has_thread) start_background_thread("rankscope-data", &sample_while_wanted);
  wanted.has_thread = true;
  return true;
}

}  // namespace rankscope
