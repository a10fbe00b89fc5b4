#include "capture/heartbeat.h"

#include <pthread.h>
#include <signal.h>

#include <chrono>
#include <condition_variable>
#include <map>
#include <random>
#include <thread>

#include "python/sampler.h"
#include "recorder/step_log.h"

namespace rankscope {
namespace {

constexpr int64_t kLongestAnchorGapNs = 10'000'000'000;

struct Heartbeat {
  std::mutex mutex;
  std::condition_variable wake;
  bool stopping = false;
  std::thread thread;
  Sampler* sampler = nullptr;
  std::map<Recorder*, Sampler*> samplers;  // each owns its rows in a dump, so it is reused
};

Heartbeat& heartbeat() {
  static Heartbeat* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { new (instance) Heartbeat; });  // the thread is gone there
    return new Heartbeat;
  }();
  return *instance;
}

void beat(Heartbeat& state, Recorder& recorder) {
  pthread_setname_np(pthread_self(), "rankscope");
  // 20 Hz on average. The jitter keeps the samples from locking on to a step of the same period.
  std::minstd_rand random(this_thread());
  std::uniform_int_distribution<int> pause_us(40'000, 60'000);
  int64_t next_anchor_ns = 0;
  std::unique_lock lock(state.mutex);
  while (!state.wake.wait_for(lock, std::chrono::microseconds(pause_us(random)),
                              [&] { return state.stopping; })) {
    store_relaxed(recorder.header().heartbeat, now());
    if (const int64_t time = read_clock_ns(CLOCK_MONOTONIC); time >= next_anchor_ns) {
      recorder.add_anchor();
      const int64_t age = time - recorder.header().first_anchor.monotonic_ns;
      next_anchor_ns = time + std::min(age, kLongestAnchorGapNs);
    }
    update_timed_detail();
    try {
      if (state.sampler) state.sampler->sample_all();
    } catch (const std::bad_alloc&) {  // one sample is lost, and the process must not abort for it
    }
  }
}

}  // namespace

void start_heartbeat() {
  Heartbeat& state = heartbeat();
  Recorder* recorder = Recorder::active();
  if (!recorder || state.thread.joinable()) return;
  state.stopping = false;
  // The thread inherits this mask, so it never takes a signal that the job's threads wait for.
  struct AllBlocked {
    sigset_t all, earlier;
    AllBlocked() {
      sigfillset(&all);
      pthread_sigmask(SIG_SETMASK, &all, &earlier);
    }
    ~AllBlocked() { pthread_sigmask(SIG_SETMASK, &earlier, nullptr); }
  } blocked;
  state.thread = std::thread(beat, std::ref(state), std::ref(*recorder));
}

void stop_heartbeat() {
  Heartbeat& state = heartbeat();
  if (!state.thread.joinable()) return;
  {
    std::lock_guard lock(state.mutex);
    state.stopping = true;
  }
  state.wake.notify_one();
  state.thread.join();
}

bool set_sampling(bool on) {
  Heartbeat& state = heartbeat();
  Recorder* recorder = Recorder::active();
  std::lock_guard lock(state.mutex);
  state.sampler = nullptr;
  if (!on || !recorder || !kFrameLayout.known || !GuardedMemory::prepare()) return false;
  Sampler*& sampler = state.samplers[recorder];
  if (!sampler) sampler = new Sampler(*recorder);
  sampler->forget_all();
  state.sampler = sampler;
  return true;
}

}  // namespace rankscope
