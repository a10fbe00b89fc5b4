#include "recorder/step_log.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <utility>
#include <vector>

namespace rankscope {
namespace {

// Ever farther apart, so that a short run is sampled throughout and not mostly in its warm-up.
constexpr int64_t kEarlyDetailedSteps[] = {0, 1, 2, 3, 6, 11, 18, 27, 38, 51, 66, 83};
constexpr int64_t kEarlySteps = 100;
// A prime, so that the samples do not always hit, or always miss, work done every 10 or 100 steps.
constexpr int64_t kDetailedEvery = 53;
constexpr int64_t kFirstDetailedNs = 60 * kSecond;
constexpr int64_t kTimedPeriodNs = 10 * kSecond;

struct StepRecord {
  Tick start;
  Tick end;
  int32_t step;
  uint32_t detailed;
  int64_t descheduled_ns;
};

struct Schedule {
  std::mutex mutex;
  std::vector<DetailListener> listeners;
  Ring* ring = nullptr;
  Detail detail = Detail::kOff;
  int64_t began_ns = 0;
  int64_t steps_seen = 0;
  int64_t requested_steps = 0;
  Tick step_start = 0;
  bool whole_step_detailed = false;
  int scheduler_statistics = -1;
  int64_t descheduled_ns = 0;
};

// It tells a rank that is slow from one that the host's other processes keep off the cores.
int64_t descheduled_since_last_call(Schedule& state) {
  char text[96] = {};
  if (pread(state.scheduler_statistics, text, sizeof text - 1, 0) <= 0) return 0;
  const char* second_field = std::strchr(text, ' ');
  const int64_t total = second_field ? std::atoll(second_field) : state.descheduled_ns;
  return total - std::exchange(state.descheduled_ns, total);
}

std::atomic<bool> is_detailed{false};

Schedule& schedule() {
  static Schedule* instance = [] {
    // Listeners take locks of torch's, which a child must not inherit from the heartbeat.
    pthread_atfork([] { schedule().mutex.lock(); }, [] { schedule().mutex.unlock(); },
                   [] {
                     if (instance->scheduler_statistics >= 0) close(instance->scheduler_statistics);
                     new (instance) Schedule;
                     is_detailed = false;
                   });
    return new Schedule;
  }();
  return *instance;
}

void set_detailed(Schedule& state, bool on) {
  state.whole_step_detailed &= on;
  if (is_detailed.exchange(on) == on) return;
  for (DetailListener listener : state.listeners) listener(on);
}

bool is_sampled(int64_t steps_seen, int64_t step) {
  if (steps_seen >= kEarlySteps) return step % kDetailedEvery == 0;
  return std::binary_search(std::begin(kEarlyDetailedSteps), std::end(kEarlyDetailedSteps),
                            steps_seen);
}

void begin_step(Schedule& state, int64_t step) {
  const bool sampled = is_sampled(state.steps_seen, step);
  state.whole_step_detailed = true;
  const bool due = state.detail == Detail::kSampled ? sampled : state.detail == Detail::kAlways;
  const bool requested = state.requested_steps > 0;
  state.requested_steps -= requested;
  set_detailed(state, due || requested);
}

}  // namespace

bool detailed() { return is_detailed.load(std::memory_order_relaxed); }

void add_detail_listener(DetailListener listener) {
  Schedule& state = schedule();
  std::lock_guard lock(state.mutex);
  state.listeners.push_back(listener);
  if (detailed()) listener(true);
}

void remove_detail_listener(DetailListener listener) {
  Schedule& state = schedule();
  std::lock_guard lock(state.mutex);
  const auto found = std::find(state.listeners.begin(), state.listeners.end(), listener);
  if (found == state.listeners.end()) return;
  state.listeners.erase(found);
  if (detailed()) listener(false);
}

void begin_steps(Detail detail) {
  Recorder* recorder = Recorder::active();
  if (!recorder) return;
  Schedule& state = schedule();
  std::lock_guard lock(state.mutex);
  state.ring = &recorder->file.ring({"steps", sizeof(StepRecord), 1 << 13,
                                     "start:tick,end:tick,step:i4,detailed:u4,descheduled:i8"});
  state.detail = detail;
  state.began_ns = read_clock_ns(CLOCK_MONOTONIC);
  state.steps_seen = 0;
  if (state.scheduler_statistics < 0) {
    state.scheduler_statistics = open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC);
  }
  descheduled_since_last_call(state);
  state.step_start = now();
  begin_step(state, recorder->step());
}

void end_steps() {
  Schedule& state = schedule();
  std::lock_guard lock(state.mutex);
  state.ring = nullptr;
  if (state.scheduler_statistics >= 0) close(std::exchange(state.scheduler_statistics, -1));
  set_detailed(state, false);
}

void finish_step(int64_t steps_finished) {
  Schedule& state = schedule();
  std::lock_guard lock(state.mutex);
  Recorder* recorder = Recorder::active();
  if (!recorder || !state.ring) return;
  const Tick end = now();
  auto* last = state.ring->find<StepRecord>(state.ring->head());
  const bool is_confirmation = last && state.steps_seen && steps_finished == recorder->step();
  if (is_confirmation) {
    store_relaxed(last->end, end);  // the job confirms a step that its optimizer has counted
  } else if (steps_finished > 0) {
    state.ring->push(StepRecord{state.step_start, end, static_cast<int32_t>(steps_finished - 1),
                                state.whole_step_detailed, descheduled_since_last_call(state)});
  }
  store_relaxed(recorder->header().step, steps_finished);
  state.step_start = end;
  state.steps_seen += !is_confirmation;
  begin_step(state, steps_finished);
}

void request_detailed_steps(int64_t count) {
  Schedule& state = schedule();
  std::lock_guard lock(state.mutex);
  state.requested_steps = count;
}

void update_timed_detail() {
  Schedule& state = schedule();
  std::lock_guard lock(state.mutex);
  if (!state.ring || state.detail != Detail::kSampled || state.steps_seen) return;
  // The heartbeat outlives the interpreter, and the listeners' libraries are being destroyed then.
  const Recorder* recorder = Recorder::active();
  if (!recorder || load_relaxed(recorder->header().exited_at)) return;
  const bool early = read_clock_ns(CLOCK_MONOTONIC) - state.began_ns < kFirstDetailedNs;
  // By the wall clock, so that all ranks sample the same moments.
  set_detailed(state,
               early || read_clock_ns(CLOCK_REALTIME) % kTimedPeriodNs < kTimedPeriodNs / 50);
}

}  // namespace rankscope
