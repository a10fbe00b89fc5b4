// A libcupti without a GPU, which a test drives through `standin`. It writes NVIDIA's own structs,
// has NVIDIA's library walk them, and aborts when its client breaks a rule of the real one.
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <iomanip>
#include <map>
#include <random>
#include <set>
#include <sstream>
#include <thread>
#include <utility>
#include <vector>

#include "cupti_records.h"

namespace {

struct Buffer {
  uint8_t* data = nullptr;
  size_t size = 0, used = 0;
  std::vector<RealKernel*> running;    // its kernels that have no end yet
  std::map<std::string, char*> names;  // they live no longer than the buffer
};

struct State {
  std::mutex mutex;
  std::mutex delivery;
  std::condition_variable unwedged;
  pid_t pid = 0;
  uint32_t version = CUPTI_API_VERSION, correlation = 0;
  CUpti_BuffersCallbackRequestFunc request = nullptr;
  CUpti_BuffersCallbackCompleteFunc complete = nullptr;
  CUpti_ActivityThreadIdType thread_ids = CUPTI_ACTIVITY_THREAD_ID_TYPE_DEFAULT;
  std::set<int> kinds, muted_calls;
  std::deque<Buffer> buffers;
  bool sealed = true, subscribed = false, wedged = false, refuses = false;
  int wedged_calls = 0, version_calls = 0;
  size_t dropped = 0;
  int flushes = 0, forced_flushes = 0, flushes_until_kernels_end = -1;
  bool kernels_ended_unseen = false;
  int64_t origin = 0, shift = 0;
  double rate = 1;
  std::mt19937 random;
}& state = *new State;

// The sanitizers of GCC 12 misread the other kind of thread-local storage in a loaded library.
[[gnu::tls_model("initial-exec")]] thread_local bool in_callback = false;

void require(bool rule, const char* broken) {
  if (rule) return;
  fprintf(stderr, "CUPTI stand-in: %s\n", broken);
  abort();
}

std::unique_lock<std::mutex> enter() {
  require(!state.pid || state.pid == getpid(), "called in a forked child");
  std::unique_lock lock(state.mutex);
  if (!state.pid) state.pid = getpid();
  return lock;
}

void* real(const char* name) {
  static void* library = dlopen(REAL_CUPTI, RTLD_NOW | RTLD_LOCAL);
  require(library, "NVIDIA's library does not load");
  return dlsym(library, name);
}

#define REAL(name) reinterpret_cast<decltype(&name)>(real(#name))

int64_t device_time() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  const int64_t epoch = 1'700'000'000'000'000'000;
  return epoch + state.shift +
         static_cast<int64_t>((time.tv_sec * 1e9 + time.tv_nsec) * state.rate);
}

template <class Record>
Record* add(CUpti_ActivityKind kind, int64_t start, int64_t end, uint32_t correlation) {
  static Record ignored;
  if (!state.kinds.count(kind)) return &ignored;
  if (state.sealed || state.buffers.back().used + sizeof(Record) > state.buffers.back().size) {
    Buffer& fresh = state.buffers.emplace_back();
    size_t most_records;
    in_callback = true;
    state.request(&fresh.data, &fresh.size, &most_records);
    in_callback = state.sealed = false;
    require(fresh.data && reinterpret_cast<uintptr_t>(fresh.data) % 8 == 0, "no aligned buffer");
  }
  Buffer& buffer = state.buffers.back();
  auto* record = new (buffer.data + buffer.used) Record{};
  buffer.used += sizeof(Record);
  record->kind = kind;
  record->start = start;
  record->end = end;
  record->correlationId = correlation;
  return record;
}

void add_call(const std::string& name, int64_t start, int64_t end, uint32_t correlation) {
  const bool runtime = name.rfind("cuda", 0) == 0;
  static std::map<std::string, uint32_t> ids;
  for (uint32_t id = 1; !ids.count(name); ++id) {
    require(id < 2048, "no such function");
    const char* known = "";
    REAL(cuptiGetCallbackName)(runtime ? CUPTI_CB_DOMAIN_RUNTIME_API : CUPTI_CB_DOMAIN_DRIVER_API,
                               id, &known);
    if (known && std::string(known, strcspn(known, "_")) == name) ids[name] = id;
  }
  if (runtime && state.muted_calls.count(ids[name])) return;
  auto* call = add<RealCall>(runtime ? CUPTI_ACTIVITY_KIND_RUNTIME : CUPTI_ACTIVITY_KIND_DRIVER,
                             start, end, correlation);
  call->cbid = ids[name];
  call->threadId =
      state.thread_ids == CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM ? gettid() : pthread_self();
}

void add_kernel(const std::string& name, int64_t start, int64_t end, uint32_t correlation,
                uint32_t stream, uint32_t graph, bool running) {
  const auto kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
  if (!state.kinds.count(kind)) return;
  auto* kernel = add<RealKernel>(kind, start, end, correlation);
  char*& shared_name = state.buffers.back().names[name];
  kernel->name = shared_name = shared_name ? shared_name : strdup(name.c_str());
  kernel->streamId = stream;
  kernel->graphId = graph;
  if (running) state.buffers.back().running.push_back(kernel);
}

// While the kind is off, CUPTI misses their end, and takes the moment at which it is on again.
void end_kernels(size_t buffers = SIZE_MAX) {
  state.kernels_ended_unseen = !state.kinds.count(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
  if (state.kernels_ended_unseen) return;
  for (Buffer& buffer : state.buffers) {
    if (!buffers--) return;
    for (RealKernel* kernel : std::exchange(buffer.running, {})) kernel->end = device_time();
  }
}

void unwedge_after(int milliseconds) {
  std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
  std::lock_guard lock(state.mutex);
  state.wedged = false;
  state.unwedged.notify_all();
}

template <class Record>
void fill_copy(Record* copy, uint32_t stream, std::istream& words) {
  int bytes, direction, source, target;
  words >> bytes >> direction >> source >> target;
  copy->bytes = bytes;
  copy->streamId = stream;
  copy->copyKind = direction;
  copy->srcKind = source;
  copy->dstKind = target;
}

// KIND START END CORRELATION STREAM ..., with times from the origin, and "-" for no time.
void play_record(const std::string& kind, std::istream& words) {
  std::string from, to, name;
  uint32_t correlation, stream, number;
  words >> from >> to >> correlation >> stream;
  const auto time = [](const std::string& text) {
    return text == "-" ? 0 : state.origin + std::stoll(text);
  };
  const int64_t start = time(from), end = time(to);
  if (kind == "call") {
    words >> name;
    add_call(name, start, end, correlation);
  } else if (kind == "kernel") {
    words >> number >> std::quoted(name);
    add_kernel(name, start, end, correlation, stream, number, false);
  } else if (kind == "copy") {
    fill_copy(add<RealCopy>(CUPTI_ACTIVITY_KIND_MEMCPY, start, end, correlation), stream, words);
  } else if (kind == "peer_copy") {
    fill_copy(add<RealPeerCopy>(CUPTI_ACTIVITY_KIND_MEMCPY2, start, end, correlation), stream,
              words);
  } else if (kind == "memset") {
    auto* fill = add<RealMemset>(CUPTI_ACTIVITY_KIND_MEMSET, start, end, correlation);
    fill->streamId = stream;
    words >> number;
    fill->bytes = number;
  } else {
    require(kind == "sync", "no such command");
    auto* sync = add<RealSync>(CUPTI_ACTIVITY_KIND_SYNCHRONIZATION, start, end, correlation);
    sync->streamId = stream;
    sync->type = CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_STREAM_SYNCHRONIZE;
  }
}

// A launch of 20 us on this thread, now, whose kernel runs for 10 us or never ends.
void launch(std::istream& words, bool running) {
  std::string name;
  uint32_t stream = 7;
  words >> name >> stream;
  const int64_t start = device_time(), microsecond = 1000 * state.rate;
  add_call("cudaLaunchKernel", start, start + 20 * microsecond, ++state.correlation);
  add_kernel(name, start + 10 * microsecond, running ? 0 : start + 20 * microsecond,
             state.correlation, stream, 0, running);
  while (device_time() < start + 20 * microsecond) {
  }
}

// The kernels of a graph share the one call that launched it.
void replay(int kernels) {
  const int64_t start = device_time();
  add_call("cudaGraphLaunch", start, start + 1, ++state.correlation);
  for (int index = 0; index < kernels; ++index) {
    add_kernel("replayed", start + 1, start + 2, state.correlation, 7, 1, false);
  }
}

void flush(bool forced) {
  std::lock_guard one_at_a_time(state.delivery);
  std::vector<Buffer> due;
  auto lock = enter();
  for (auto at = state.buffers.begin(); at != state.buffers.end();) {
    if (!at->running.empty() && !forced) {
      ++at;
      continue;
    }
    state.sealed |= at + 1 == state.buffers.end();
    due.push_back(std::move(*at));
    at = state.buffers.erase(at);
  }
  std::shuffle(due.begin(), due.end(), state.random);
  const auto complete = state.complete;
  lock.unlock();
  in_callback = true;
  for (Buffer& buffer : due) {
    complete(nullptr, 0, buffer.data, buffer.size, buffer.used);
    for (auto& [text, name] : buffer.names) free(name);
  }
  in_callback = false;
}

void take_over() {
  state.request = [](uint8_t** data, size_t* size, size_t*) { *data = new uint8_t[*size = 4096]; };
  state.complete = [](CUcontext, uint32_t, uint8_t*, size_t, size_t) {};
}

void deliver_foreign_buffer() {
  std::vector<RealKernel> foreign(1);
  foreign[0].kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
  auto complete = (enter(), state.complete);
  complete(nullptr, 0, reinterpret_cast<uint8_t*>(foreign.data()), sizeof(RealKernel),
           sizeof(RealKernel));
}

}  // namespace

extern "C" long standin(const char* line) {
  std::istringstream words(line);
  std::string command;
  int64_t number = 0;
  words >> command;
  if (command == "deliver") return std::thread(flush, false).join(), 0;  // as its own thread does
  if (command == "foreign_buffer") return deliver_foreign_buffer(), 0;
  auto lock = enter();
  if (command == "held_buffers") return state.buffers.size();
  if (command == "enabled_kinds") return state.kinds.size();
  if (command == "flushes") return state.flushes;
  if (command == "forced_flushes") return state.forced_flushes;
  if (command == "wedged_calls") return state.wedged_calls;
  if (command == "version_calls") return state.version_calls;
  if (command == "subscribed") return state.subscribed;
  if (command == "thread_ids") return state.thread_ids;
  if (command == "launch" || command == "launch_endless")
    launch(words, command != "launch");
  else if (command == "replay")
    replay((words >> number, number));
  else if (command == "end_kernels")
    end_kernels();
  else if (command == "end_oldest_kernels")
    end_kernels(1);
  else if (command == "end_kernels_at_flush")
    words >> state.flushes_until_kernels_end;
  else if (command == "unwedge_after")
    std::thread(unwedge_after, (words >> number, number)).detach();
  else if (command == "origin")
    state.origin = device_time() + (words >> number, number);
  else if (command == "new_buffer")
    state.sealed = true;
  else if (command == "drop")
    words >> state.dropped;
  else if (command == "version")
    words >> state.version;
  else if (command == "subscriber")
    words >> state.subscribed;
  else if (command == "clock")
    words >> state.shift >> state.rate;
  else if (command == "refuse")
    state.refuses = true;
  else if (command == "take_over")
    take_over();
  else if (command == "wedge")
    words >> state.wedged, state.unwedged.notify_all();
  else
    play_record(command, words);
  return 0;
}

CUptiResult cuptiGetVersion(uint32_t* version) {
  return enter(), ++state.version_calls, *version = state.version, CUPTI_SUCCESS;
}

CUptiResult cuptiGetTimestamp(uint64_t* time) {
  auto lock = enter();
  *time = device_time();
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char** name) {
  static const auto function = REAL(cuptiGetCallbackName);
  return function(domain, id, name);
}

CUptiResult cuptiActivityGetNextRecord(uint8_t* buffer, size_t bytes, CUpti_Activity** record) {
  static const auto function = REAL(cuptiActivityGetNextRecord);
  return function(buffer, bytes, record);
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle*, CUpti_CallbackFunc, void*) {
  auto lock = enter();
  if (state.subscribed) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
  state.subscribed = true;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle) {
  return enter(), state.subscribed = false, CUPTI_SUCCESS;
}

CUptiResult cuptiGetThreadIdType(CUpti_ActivityThreadIdType* type) {
  return enter(), *type = state.thread_ids, CUPTI_SUCCESS;
}

CUptiResult cuptiSetThreadIdType(CUpti_ActivityThreadIdType type) {
  return enter(), state.thread_ids = type, CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                           CUpti_BuffersCallbackCompleteFunc complete) {
  return enter(), state.request = request, state.complete = complete, CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
  auto lock = enter();
  require(kind != CUPTI_ACTIVITY_KIND_KERNEL, "kernels would run one at a time");
  require(state.request, "a kind was enabled before the callbacks were registered");
  if (state.refuses && kind == CUPTI_ACTIVITY_KIND_MEMSET) return CUPTI_ERROR_NOT_COMPATIBLE;
  if (kind == CUPTI_ACTIVITY_KIND_RUNTIME) state.muted_calls.clear();
  state.kinds.insert(kind);
  if (state.kernels_ended_unseen) end_kernels();
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
  return enter(), state.kinds.erase(kind), CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnableDriverApi(CUpti_CallbackId, uint8_t) { return CUPTI_SUCCESS; }

CUptiResult cuptiActivityEnableRuntimeApi(CUpti_CallbackId id, uint8_t on) {
  auto lock = enter();
  if (!on) state.muted_calls.insert(id);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext, uint32_t, size_t* dropped) {
  return enter(), *dropped = state.dropped, state.dropped = 0, CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushAll(uint32_t flags) {
  require(!in_callback, "a flush within a callback");
  auto lock = enter();
  ++state.wedged_calls;
  state.unwedged.wait(lock, [] { return !state.wedged; });
  --state.wedged_calls;
  if (state.flushes_until_kernels_end >= 0 && !state.flushes_until_kernels_end--) end_kernels();
  ++state.flushes;
  state.forced_flushes += flags == CUPTI_ACTIVITY_FLAG_FLUSH_FORCED;
  lock.unlock();
  flush(flags == CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
  return CUPTI_SUCCESS;
}
