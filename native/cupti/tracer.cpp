#include "cupti/tracer.h"

#include <condition_variable>
#include <exception>
#include <optional>
#include <stdexcept>

#include "cupti/client.h"
#include "recorder/background_thread.h"
#include "recorder/step_log.h"

namespace rankscope::cupti {
namespace {

using namespace std::chrono_literals;

// The job waits for a switch so that a detailed step has all of its kernels, and no others.
constexpr auto kLongestSwitch = 500ms;
constexpr auto kLongestLastFlush = 2s;

struct Wish {
  ActivityLog* log = nullptr;
  Limits limits{};
  bool tracing = false;
  WindowEnd leaves_because = WindowEnd::kDetached;
  uint64_t number = 0;
};

struct Tracer {
  std::optional<Library> library;
  std::map<Recorder*, ActivityLog*> logs;
  bool was_unclaimed = false;
  bool inherited = false;
  std::atomic<bool> is_attached{false};
  std::chrono::nanoseconds patience{0};
  std::atomic<bool> is_abandoned{false};

  std::mutex mutex;
  std::condition_variable wished, granted;
  Wish wish;
  uint64_t granted_number = 0;
  bool thread_runs = false;
};

Tracer& tracer() {
  static Tracer* instance = [] {
    // CUPTI's threads are gone in a child, so any call to it could hang there.
    pthread_atfork(nullptr, nullptr, [] {
      const bool inherited = instance->library || instance->inherited;
      (new (instance) Tracer)->inherited = inherited;
    });
    return new Tracer;
  }();
  return *instance;
}

void serve(Tracer& state) {
  std::optional<Client> client;
  ActivityLog* served = nullptr;
  std::unique_lock lock(state.mutex);
  while (served || state.wish.number != state.granted_number) {
    const Wish wish = state.wish;
    lock.unlock();
    if (client && wish.log != served) {
      client->leave(wish.leaves_because);
      client.reset();
    }
    try {
      if (wish.log && !client)
        client.emplace(*state.library, *wish.log, wish.limits, state.is_abandoned);
    } catch (const std::bad_alloc&) {  // nothing is traced, and the job goes on
    }
    served = client ? wish.log : nullptr;
    if (client) client->set_tracing(wish.tracing);
    lock.lock();
    state.granted_number = wish.number;
    state.granted.notify_all();
    if (!client) continue;
    lock.unlock();
    const std::chrono::nanoseconds pause(client->keep_up());
    lock.lock();
    state.wished.wait_for(lock, pause, [&] { return state.wish.number != wish.number; });
  }
  state.thread_runs = false;
}

// Returns whether our thread has carried out every wish so far.
template <class Change>
bool request(std::chrono::nanoseconds patience, bool even_if_behind, Change change) {
  Tracer& state = tracer();
  std::unique_lock lock(state.mutex);
  const bool is_behind = state.wish.number != state.granted_number;
  change(state.wish);
  if (!state.thread_runs && !state.wish.log) return true;
  if (!state.thread_runs) start_background_thread("rankscope-gpu", [&state] { serve(state); });
  state.thread_runs = true;
  const uint64_t number = ++state.wish.number;
  state.wished.notify_one();
  if (is_behind && !even_if_behind) return false;  // it has kept the job waiting once already
  return state.granted.wait_for(lock, patience, [&] { return state.granted_number >= number; });
}

void follow_detail(bool on) {
  // Detaching ends the window by itself, after its kernels.
  if (!tracer().is_attached) return;
  try {
    request(kLongestSwitch, false, [&](Wish& wish) { wish.tracing = on; });
  } catch (const std::system_error&) {  // the thread could not start, which `attach` has reported
  }
}

// NCCL's watchdog meets a CUDA error and lets it end the process, with no exit handler run.
void flush_when_terminated() {
  static const std::terminate_handler earlier = std::set_terminate([] {
    request(kLongestLastFlush, true, [](Wish& wish) {
      wish.log = nullptr;
      wish.leaves_because = WindowEnd::kTerminated;
    });
    earlier();
  });
}

// We hold no subscription, since torch.profiler would find it taken and lose its GPU trace.
bool is_unclaimed(const Library& library) {
  void* handle = nullptr;
  const Result result =
      library.subscribe(&handle, [](void*, int, uint32_t, const void*) {}, nullptr);
  if (result == kAnotherSubscriber) return false;
  if (result != kSuccess) {
    throw std::runtime_error("CUPTI refused to start (error " + std::to_string(result) + ")");
  }
  library.unsubscribe(handle);
  return true;
}

}  // namespace

bool attach(const Limits& limits, bool subscriber_is_idle) {
  Tracer& state = tracer();
  Recorder* recorder = Recorder::active();
  if (!recorder) return true;
  if (state.inherited) throw std::runtime_error("this process was forked from one that used CUPTI");
  if (state.is_abandoned) throw std::runtime_error("CUPTI has stopped answering");
  if (!state.library) state.library = find_library();
  state.was_unclaimed = state.was_unclaimed || subscriber_is_idle || is_unclaimed(*state.library);
  if (!state.was_unclaimed) return false;
  ActivityLog*& log = state.logs[recorder];
  if (!log) log = new ActivityLog(*recorder, *state.library);
  flush_when_terminated();
  rest();
  state.patience = std::chrono::nanoseconds(limits.patience_ns);
  request(state.patience, false,
          [&](Wish& wish) { wish = {log, limits, false, WindowEnd::kDetached, wish.number}; });
  state.is_attached = true;
  add_detail_listener(&follow_detail);
  return true;
}

void rest() { remove_detail_listener(&follow_detail); }

bool detach() {
  Tracer& state = tracer();
  const bool was_attached = state.is_attached.exchange(false);
  rest();
  return request(state.patience, was_attached, [](Wish& wish) { wish.log = nullptr; });
}

void abandon() { tracer().is_abandoned = true; }

}  // namespace rankscope::cupti
