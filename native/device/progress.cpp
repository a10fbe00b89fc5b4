#include "device/progress.h"

#include <utility>

#include "recorder/background_thread.h"
#include "recorder/notes.h"
#include "text/json.h"

namespace rankscope {
namespace {

using namespace torch_abi;

constexpr int64_t kPollPeriodNs = kSecond / 100;
constexpr int64_t kProbePeriodNs = kSecond / 2;
constexpr int64_t kPatienceNs =
    kSecond / 10;  // the longest that the job ever waits for our threads
constexpr size_t kMostPendingMarks = 8192;
constexpr size_t kMostPendingBeforeProbe = 128;  // each takes a place in the launch queue

struct MarkRecord {
  Tick queued;
  Tick reached;
  uint64_t label;
  int64_t stream;
  StackId stack;
  int32_t step;
  MarkKind kind;
  uint32_t padding;
};

std::atomic<DeviceProgress*> started{nullptr};  // never freed: a blocked thread may still use it
std::atomic<int> pauses{0};
std::atomic<int> threads_at_the_device{0};

int64_t monotonic_ns() { return read_clock_ns(CLOCK_MONOTONIC); }

void sleep_for(int64_t nanoseconds) {
  std::this_thread::sleep_for(std::chrono::nanoseconds(nanoseconds));
}

template <class Condition>
void wait_briefly_until(Condition condition) {
  const int64_t deadline = monotonic_ns() + kPatienceNs;
  while (!condition() && monotonic_ns() < deadline) sleep_for(kSecond / 10'000);
}

Tick tick_at(const Anchor& first, int64_t time_ns) {
  const Anchor latest = take_anchor();
  const double ticks_per_ns =
      static_cast<double>(latest.tick - first.tick) / (latest.monotonic_ns - first.monotonic_ns);
  return latest.tick - static_cast<int64_t>((latest.monotonic_ns - time_ns) * ticks_per_ns);
}

template <class Action>
void for_each_call(const CallRange& calls, Action action) {
  for (RecordId id = calls.first; calls.log && id <= calls.last; ++id) action(*calls.log, id);
}

StackId stack_of(const CallRange& calls) {
  const CollectiveRecord* record = calls.log->recent(calls.first);
  return record ? record->stack : 0;
}

}  // namespace

DeviceProgress::Pending::Pending(Event event, RecordId mark, MarkKind kind, const CallRange& calls)
    : event(event), mark(mark), kind(kind), calls(calls), queued_ns(monotonic_ns()) {}

DeviceProgress::DeviceProgress(Recorder& recorder, Device device, const GuardSlots& slots)
    : recorder_(recorder),
      ring_(recorder.file.ring(
          {"device_marks", sizeof(MarkRecord), 1 << 13,
           "queued:tick,reached:tick,label:u8,stream:i8,stack:stack,step:i4,kind:u4"})),
      guard_(device, slots) {}

void DeviceProgress::start(Recorder& recorder, Device device, const GuardSlots& slots) {
  stop();
  auto* progress = new DeviceProgress(recorder, device, slots);
  progress->guard_.start_noticing_streams();
  start_background_thread("rankscope-poll", [progress] {
    progress->repeat(kPollPeriodNs, [progress] { progress->poll(); });
  });
  start_background_thread("rankscope-probe", [progress] {
    progress->repeat(kProbePeriodNs, [progress] { progress->probe(); });
  });
  started = progress;
}

void DeviceProgress::stop() {
  DeviceProgress* progress = started.exchange(nullptr);
  if (!progress || Recorder::latest() != &progress->recorder_) return;  // a fork has no threads
  const uint64_t rounds = progress->rounds_;
  wait_briefly_until([&] { return !progress->is_running_ || progress->rounds_ > rounds + 1; });
  progress->is_running_ = false;
  // The driver is unloaded at exit, and must not be in use by then.
  wait_briefly_until([] { return threads_at_the_device == 0; });
}

DeviceProgress* DeviceProgress::current() {
  DeviceProgress* progress = started;
  const bool is_usable = progress && progress->is_running_ && !pauses;
  return is_usable && Recorder::active() == &progress->recorder_ ? progress : nullptr;
}

bool DeviceProgress::follows(Device device) {
  const DeviceProgress* progress = started;
  if (!progress) return false;
  const Device followed = progress->guard_.device();
  return followed.type == device.type && followed.index == device.index;
}

void DeviceProgress::pause() {
  ++pauses;
  wait_briefly_until([] { return threads_at_the_device == 0; });
}

void DeviceProgress::resume() { --pauses; }

// The job meets a device's error by itself, at its next call. Ours only ends the marks.
template <class Work>
void DeviceProgress::contain(Work work) {
  try {
    work();
  } catch (const std::exception& error) {
    if (!is_running_.exchange(false)) return;
    const std::string_view message = error.what();
    const std::string first_line(message.substr(0, std::min<size_t>(message.find('\n'), 400)));
    if (has_worked_) {
      write_note(recorder_, "device_error", R"("message":)" + json_string(first_line));
    } else {
      write_note(recorder_, "gap",
                 R"("text":)" + json_string("the device's progress is unknown: " + first_line));
    }
  }
}

template <class Work>
void DeviceProgress::repeat(int64_t period_ns, Work work) {
  bool has_entered = false;
  for (sleep_for(period_ns); is_running_; sleep_for(period_ns)) {
    ++threads_at_the_device;  // before the look at `pauses`, so that `pause` cannot miss us
    if (!pauses && is_running_) {
      contain([&] {
        if (!std::exchange(has_entered, true)) guard_.enter_thread();
        work();
      });
    }
    --threads_at_the_device;
  }
}

void DeviceProgress::mark(MarkKind kind, uint64_t label, StackId stack) {
  contain([&] { place(guard_.current_stream().id, kind, label, stack, {}); });
}

void DeviceProgress::begin_calls(const CallRange& calls) {
  for_each_call(calls, [](CollectiveLog& log, RecordId id) {
    log.change_flags(id, CollectiveRecord::kMarked, 0);
  });
  bool is_placed = false;
  contain([&] {
    const int64_t stream = guard_.current_stream().id;
    is_placed = place(stream, MarkKind::kCallBegin, calls.first, stack_of(calls), calls);
  });
  for_each_call(is_placed ? CallRange{} : calls, [](CollectiveLog& log, RecordId id) {
    log.change_flags(id, 0, CollectiveRecord::kMarked);
  });
  DeviceGuard::take_noticed_stream();
}

void DeviceProgress::end_backend_calls(const CallRange& calls) {
  if (const auto stream = DeviceGuard::take_noticed_stream()) {
    contain([&] { place_end(*stream, calls); });
  }
}

void DeviceProgress::end_calls(const CallRange& calls) {
  contain([&] { place_end(guard_.current_stream().id, calls); });
}

void DeviceProgress::place_end(int64_t stream, const CallRange& calls) {
  const bool holds_stream = stream == guard_.current_stream().id;
  const MarkKind kind = holds_stream ? MarkKind::kCallEnd : MarkKind::kBackendEnd;
  const uint16_t flags =
      CollectiveRecord::kEndMarked | (holds_stream ? CollectiveRecord::kHoldsStream : 0);
  for_each_call(calls, [&](CollectiveLog& log, RecordId id) { log.change_flags(id, flags, 0); });
  if (!place(stream, kind, calls.first, stack_of(calls), calls)) {
    for_each_call(calls, [&](CollectiveLog& log, RecordId id) { log.change_flags(id, 0, flags); });
  }
}

// The mark is in the dump before its event is recorded, which is where a full launch queue blocks.
bool DeviceProgress::place(int64_t stream, MarkKind kind, uint64_t label, StackId stack,
                           const CallRange& calls) {
  std::unique_lock lock(mutex_);
  Queue& queue = queues_[stream];
  if (queue.marks.size() >= kMostPendingMarks) return false;
  Event event = nullptr;
  if (!spare_events_.empty()) {
    event = spare_events_.back();
    spare_events_.pop_back();
  }
  const RecordId mark =
      ring_.push(MarkRecord{now(), 0, label, stream, stack, recorder_.step(), kind, 0});
  Pending& pending = queue.marks.emplace_back(event, mark, kind, calls);
  queue.last_queued_ns = pending.queued_ns;
  lock.unlock();
  guard_.record(pending.event, stream);
  pending.is_recorded = true;
  return true;
}

void DeviceProgress::poll() {
  std::vector<Queue*> queues;
  {
    std::lock_guard lock(mutex_);
    for (auto& [stream, queue] : queues_) queues.push_back(&queue);
  }
  // A call's end waits for its beginning, which may be on a stream that comes later in the round.
  for (bool has_advanced = true; has_advanced;) {
    has_advanced = false;
    for (Queue* queue : queues) {
      while (!pauses && advance(*queue)) has_advanced = true;
    }
  }
  if (!pauses) store_release(recorder_.header().device_polled_at, now());
  ++rounds_;
}

// Whether the stream has reached its oldest mark.
bool DeviceProgress::advance(Queue& queue) {
  std::unique_lock lock(mutex_);
  if (queue.marks.empty()) return false;
  Pending& oldest = queue.marks.front();
  lock.unlock();

  const bool is_end = oldest.kind == MarkKind::kCallEnd || oldest.kind == MarkKind::kBackendEnd;
  bool has_begun = true;
  for_each_call(is_end ? oldest.calls : CallRange{}, [&](CollectiveLog& log, RecordId id) {
    has_begun &= log.start_on_device(id, queue.last_reached);
  });
  if (!has_begun || !oldest.is_recorded) return false;
  const int64_t asked_ns = monotonic_ns();
  if (!guard_.is_reached(oldest.event)) {
    queue.last_unreached_ns = asked_ns;
    return false;
  }

  const Tick reached = time_of(oldest.event, std::max(oldest.queued_ns, queue.last_unreached_ns));
  queue.last_reached = reached;
  for_each_call(oldest.calls, [&](CollectiveLog& log, RecordId id) {
    is_end ? log.finish_on_device(id, reached) : log.reach_on_device(id, reached);
  });
  if (auto* record = ring_.find<MarkRecord>(oldest.mark)) store_release(record->reached, reached);
  add_relaxed(recorder_.header().activity, 1);
  has_worked_ = true;

  lock.lock();
  if (oldest.event) spare_events_.push_back(oldest.event);
  queue.marks.pop_front();
  return true;
}

// It may keep the event as its reference, and then hands the old one back in its place.
Tick DeviceProgress::time_of(Event& event, int64_t earliest_ns) {
  const int64_t latest_ns = monotonic_ns();
  const int64_t elapsed_ns = reference_ ? guard_.nanoseconds_between(reference_, event) : 0;
  const int64_t device_ns = reference_device_ns_ + elapsed_ns;
  if (!reference_ || elapsed_ns > kSecond) {  // CUDA gives a float, which is exact only nearby
    std::swap(reference_, event);
    reference_device_ns_ = device_ns;
  }
  const int64_t host_ns = clock_.host_time(device_ns, earliest_ns, latest_ns);
  return tick_at(recorder_.header().first_anchor, host_ns);
}

// Only the default stream: another may have been destroyed, or be in a capture that C++ began.
void DeviceProgress::probe() {
  {
    std::lock_guard lock(mutex_);
    const Queue& queue = queues_[kDefaultStream];
    const bool is_recent = monotonic_ns() - queue.last_queued_ns < kProbePeriodNs;
    if (is_recent || queue.marks.size() >= kMostPendingBeforeProbe) return;
  }
  if (guard_.may_use_default_stream() && !guard_.is_idle(kDefaultStream)) {
    place(kDefaultStream, MarkKind::kProbe, 0, 0, {});
  }
}

}  // namespace rankscope
