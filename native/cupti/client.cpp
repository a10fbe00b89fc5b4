#include "cupti/client.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "cupti/buffer_pool.h"

namespace rankscope::cupti {
namespace {

constexpr int64_t kMillisecond = 1'000'000;
// The first flushes follow each other quickly, so that their anchors show the clock's unit.
constexpr int64_t kFirstPeriodNs = 2 * kMillisecond;
constexpr int64_t kPeriodNs = 250 * kMillisecond;
constexpr int64_t kClosingPeriodNs = 10 * kMillisecond;
constexpr uint64_t kMostUntimedKernels = 10'000;
constexpr uint64_t kMostSilentSteps = 3;
constexpr Kind kDeviceKinds[] = {Kind::kKernel, Kind::kCopy, Kind::kMemset, Kind::kPeerCopy};
constexpr Kind kCallKinds[] = {Kind::kRuntimeCall, Kind::kDriverCall};

// CUPTI may call back at any time, even during exit, so nothing that it reaches is ever destroyed.
BufferPool* pool = nullptr;
decltype(Library::take_dropped_count) take_dropped_count = nullptr;
std::atomic<ActivityLog*> receiver{nullptr};

int64_t monotonic_ns() { return read_clock_ns(CLOCK_MONOTONIC); }

void lend_buffer(uint8_t** buffer, size_t* bytes, size_t* most_records) {
  *buffer = pool->lend();
  *bytes = BufferPool::kBufferBytes;
  *most_records = 0;
}

void receive_buffer(void* context, uint32_t stream, uint8_t* buffer, size_t, size_t valid_bytes) {
  ActivityLog* log = receiver;
  if (log && &log->recorder == Recorder::latest()) {  // which is null in a forked child
    if (pool->owns(buffer)) log->decode(buffer, valid_bytes);
    if (pool->is_spare(buffer)) add_relaxed(log->status.discarded_buffers, 1);
    size_t dropped = 0;
    take_dropped_count(context, stream, &dropped);
    add_relaxed(log->status.dropped_records, dropped);
  }
  if (pool->owns(buffer)) pool->take_back(buffer);  // any other was lent by an earlier client
}

}  // namespace

Client::Client(const Library& library, ActivityLog& log, const Limits& limits,
               const std::atomic<bool>& is_abandoned)
    : library_(library),
      log_(log),
      limits_(limits),
      is_abandoned_(is_abandoned),
      period_ns_(kFirstPeriodNs),
      last_step_(log.recorder.step()),
      records_heard_(log.records_written()) {
  if (!pool) {
    take_dropped_count = library.take_dropped_count;
    pool = new BufferPool;
  }
  lent_at_start_ = pool->lent_count();
  receiver = &log;
  call(library_.get_thread_id_type, &earlier_thread_id_type_);
  if (succeeded(call(library_.set_thread_id_type, kSystemThreadIds))) {
    succeeded(call(library_.register_callbacks, &lend_buffer, &receive_buffer));
  }
  log_.add_anchor();
}

void Client::set_tracing(bool wanted) {
  watch_for_silence();
  if (wanted != wanted_) budget_.is_spent = false;
  wanted_ = wanted;
  open_or_close(WindowEnd::kScheduled);
}

int64_t Client::keep_up() {
  if (monotonic_ns() >= next_flush_ns_) {
    if (open_ || closing_ || holds_buffers()) flush(0);
    watch_closing_window();
    watch_budget();
    if (period_ns_ < kPeriodNs || log_.records_written() != anchored_records_) log_.add_anchor();
    anchored_records_ = log_.records_written();
    watch_for_silence();
    watch_for_stall();
    // CUPTI has run out of device memory for timestamps, and would go on taking more.
    if (log_.untimed_streak() >= kMostUntimedKernels) {
      store_relaxed(log_.status.timing_lost, 1);
      broken_ = true;
      open_or_close(WindowEnd::kScheduled);
    }
    next_flush_ns_ = monotonic_ns() + (closing_ ? kClosingPeriodNs : period_ns_);
    period_ns_ = std::min(2 * period_ns_, kPeriodNs);
  }
  return next_flush_ns_ - monotonic_ns();
}

void Client::leave(WindowEnd cause) {
  // A forced flush loses the times of kernels that still run, so they get a moment to finish.
  const int64_t drain_ns = cause == WindowEnd::kTerminated ? 0 : limits_.drain_ns;
  const int64_t give_up_ns = monotonic_ns() + drain_ns;
  for (flush(0); holds_buffers() && monotonic_ns() < give_up_ns; flush(0)) {
    std::this_thread::sleep_for(std::chrono::nanoseconds(kClosingPeriodNs));
  }
  watch_for_silence();
  if (open_) {
    if (holds_buffers()) flush(kForcedFlush);
    close_window(cause);
  }
  if (closing_) {
    switch_off();
    log_.end_window(closing_);
  }
  log_.add_anchor();
  add_relaxed(log_.status.unreturned_buffers, std::max(0, pool->lent_count() - lent_at_start_));
  receiver = nullptr;
  call(library_.set_thread_id_type, earlier_thread_id_type_);
}

bool Client::succeeded(Result result) {
  if (result != kSuccess) {
    store_relaxed(log_.status.error, result);
    broken_ = true;
  }
  return result == kSuccess;
}

bool Client::holds_buffers() const { return pool->lent_count() > lent_at_start_; }

void Client::flush(uint32_t flags) {
  call(library_.flush_all, flags);
  if (flags == kForcedFlush) log_.forget_untimed();
}

void Client::open_or_close(WindowEnd cause) {
  const auto should_be_open = [&] { return wanted_ && !broken_ && !budget_.is_spent; };
  if (!open_ && should_be_open()) open_window();
  if (open_ && !should_be_open()) close_window(cause);
  if (closing_ && broken_) {
    switch_off();
    log_.end_window(std::exchange(closing_, 0));
  }
}

void Client::open_window() {
  log_.add_anchor();
  open_ = log_.open_window();
  budget_ = {log_.recorder.step(), log_.events_written(), monotonic_ns(), 0, false};
  has_chosen_buffers_ = false;  // kernels from between the windows may be in any of them
  const auto enable = [&](Kind kind) { return succeeded(call(library_.enable, kind)); };
  if (!std::all_of(std::begin(kDeviceKinds), std::end(kDeviceKinds), enable)) return;
  if (!std::all_of(std::begin(kCallKinds), std::end(kCallKinds), enable)) return;
  call(library_.enable, Kind::kSync);
  // Enabling a kind enables all of its calls again.
  if (!library_.enable_driver_call || !library_.enable_runtime_call) return;
  for (uint32_t id : log_.chatty_calls(Domain::kDriver)) call(library_.enable_driver_call, id, 0);
  for (uint32_t id : log_.chatty_calls(Domain::kRuntime)) call(library_.enable_runtime_call, id, 0);
}

void Client::close_window(WindowEnd cause) {
  for (const Kind kind : kCallKinds) call(library_.disable, kind);
  call(library_.disable, Kind::kSync);
  log_.close_window(open_, cause);
  if (closing_) log_.end_window(closing_);  // what is left of it is awaited with this one
  closing_ = std::exchange(open_, 0);
  has_chosen_buffers_ = false;
  next_flush_ns_ = 0;
  close_by_ns_ = monotonic_ns() + limits_.window_ns;
}

// What still runs is fetched with no end, so that CUPTI keeps no record to give a wrong one.
void Client::switch_off() {
  if (holds_buffers()) flush(kForcedFlush);
  for (const Kind kind : kDeviceKinds) call(library_.disable, kind);
  if (holds_buffers()) flush(kForcedFlush);
}

// A busy GPU always runs something, so only the buffers from before the close are awaited.
void Client::watch_closing_window() {
  if (!closing_) return;
  if (!std::exchange(has_chosen_buffers_, true)) pool->await_all_lent();
  if (holds_buffers() && pool->awaits_any() && monotonic_ns() < close_by_ns_) return;
  if (!open_) switch_off();
  log_.end_window(std::exchange(closing_, 0));
}

// A step may never end, and CUPTI has run out of device memory on a long trace of graphs.
void Client::watch_budget() {
  const int64_t time = monotonic_ns();
  if (budget_.step != log_.recorder.step()) {
    budget_ = {log_.recorder.step(), log_.events_written(), time, 0, false};
  } else if (open_) {
    const bool is_busy = holds_buffers() || log_.records_written() != anchored_records_;
    if (is_busy) budget_.spent_ns += time - budget_.counted_until_ns;
    budget_.counted_until_ns = time;
    budget_.is_spent = budget_.spent_ns >= limits_.window_ns ||
                       log_.events_written() - budget_.first_event >= log_.event_capacity();
  }
  open_or_close(WindowEnd::kOverBudget);
}

// Another tool can take the callbacks without a word, and then nothing more arrives.
void Client::watch_for_silence() {
  const int32_t step = log_.recorder.step();
  if (log_.records_written() != records_heard_ || holds_buffers()) {
    records_heard_ = log_.records_written();
    silent_steps_ = 0;
  } else if (open_ && records_heard_ && step > last_step_) {
    silent_steps_ += step - last_step_;
    if (silent_steps_ >= kMostSilentSteps) store_relaxed(log_.status.silent_steps, silent_steps_);
  }
  last_step_ = step;
}

void Client::watch_for_stall() {
  const auto progress = [&] {
    return log_.records_written() + log_.recorder.step() +
           load_relaxed(log_.recorder.header().activity);
  };
  if (progress() != progress_ || !holds_buffers()) {
    forced_in_this_stall_ &= progress() == progress_;
    progress_ = progress();
    progressed_ns_ = monotonic_ns();
  } else if (!forced_in_this_stall_ && monotonic_ns() - progressed_ns_ >= limits_.stall_ns) {
    flush(kForcedFlush);
    forced_in_this_stall_ = true;
    progress_ = progress();
  }
}

}  // namespace rankscope::cupti
