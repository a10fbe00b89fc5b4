#include "capture/heartbeat.h"

#include <pthread.h>

#include <cinttypes>
#include <cstdio>
#include <map>
#include <random>
#include <utility>

#include "capture/endings.h"
#include "phases/evaluation_log.h"
#include "python/sampler.h"
#include "recorder/background_thread.h"
#include "recorder/step_log.h"

namespace rankscope {
namespace {

constexpr int64_t kLongestAnchorGapNs = 10 * kSecond;
constexpr int64_t kShortestFreezeNs = 2 * kSecond;

struct Heartbeat {
  // Built for a glibc before 2.30, std::condition_variable waits by the wall clock, which can step.
  Heartbeat() {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&wake, &attributes);
    pthread_condattr_destroy(&attributes);
  }

  // The caller holds the mutex.
  void pause_until(int64_t time_ns) {
    const timespec time{time_ns / kSecond, time_ns % kSecond};
    while (!stopping && pthread_cond_timedwait(&wake, mutex.native_handle(), &time) == 0) {
    }
  }

  std::mutex mutex;
  pthread_cond_t wake;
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

// The watcher takes this time off the rank's waits, or a suspended job would wake up to an abort.
void note_freeze(Recorder& recorder, int64_t lasted_ns) {
  char text[256];
  std::snprintf(text, sizeof text,
                R"({"kind":"gap","tick":%)" PRIu64 R"(,"step":%d,"frozen_ns":%)" PRId64
                R"(,"text":"the process was stopped for %d s, as by SIGSTOP or a debugger"})",
                now(), recorder.step(), lasted_ns, static_cast<int>(lasted_ns / kSecond));
  push_text(recorder.notes, text);
}

void beat(Heartbeat& state, Recorder& recorder, int64_t time) {
  // 20 Hz on average. The jitter keeps the samples from locking on to a step of the same period.
  std::minstd_rand random(this_thread());
  std::uniform_int_distribution<int> pause_ns(40'000'000, 60'000'000);
  int64_t next_anchor_ns = 0;
  std::lock_guard lock(state.mutex);
  while (true) {
    state.pause_until(read_clock_ns(CLOCK_MONOTONIC) + pause_ns(random));
    const Tick tick = now();  // first, so that a freeze in between is noted before it shows
    const int64_t earlier = std::exchange(time, read_clock_ns(CLOCK_MONOTONIC));
    if (time - earlier >= kShortestFreezeNs) note_freeze(recorder, time - earlier);
    if (state.stopping) return;
    store_release(recorder.header().heartbeat, tick);
    take_stuck_signals();
    if (time >= next_anchor_ns) {
      recorder.add_anchor();
      const int64_t age = time - recorder.header().first_anchor.monotonic_ns;
      next_anchor_ns = time + std::min(age, kLongestAnchorGapNs);
    }
    update_timed_detail();
    probe_long_stretch();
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
  state.thread = background_thread(
      "rankscope",
      [&state, recorder, time = read_clock_ns(CLOCK_MONOTONIC)] { beat(state, *recorder, time); });
}

void stop_heartbeat() {
  Heartbeat& state = heartbeat();
  if (!state.thread.joinable()) return;
  {
    std::lock_guard lock(state.mutex);
    state.stopping = true;
  }
  pthread_cond_signal(&state.wake);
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
