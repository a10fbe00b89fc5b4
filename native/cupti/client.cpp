#include "cupti/client.h"

#include <algorithm>
#include <thread>

#include "cupti/buffer_pool.h"

namespace rankscope::cupti {
namespace {

constexpr int64_t kMillisecond = 1'000'000;
// The first flushes follow each other quickly, so that their anchors show the clock's unit.
constexpr int64_t kFirstPeriodNs = 2 * kMillisecond;
constexpr int64_t kPeriodNs = 250 * kMillisecond;
constexpr int64_t kLongestDrainNs = 1000 * kMillisecond;
constexpr uint64_t kMostUntimedKernels = 10'000;
constexpr uint64_t kMostSilentSteps = 3;
constexpr Kind kNeededKinds[] = {Kind::kKernel,   Kind::kCopy,        Kind::kMemset,
                                 Kind::kPeerCopy, Kind::kRuntimeCall, Kind::kDriverCall};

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

Client::Client(const Library& library, ActivityLog& log, int64_t stall_ns)
    : library_(library),
      log_(log),
      stall_ns_(stall_ns),
      period_ns_(kFirstPeriodNs),
      last_step_(log.recorder.step()),
      records_heard_(log.records_written()) {
  if (!pool) {
    take_dropped_count = library.take_dropped_count;
    pool = new BufferPool;
  }
  lent_at_start_ = pool->lent_count();
  receiver = &log;
  library_.get_thread_id_type(&earlier_thread_id_type_);
  if (succeeded(library_.set_thread_id_type(kSystemThreadIds))) {
    succeeded(library_.register_callbacks(&lend_buffer, &receive_buffer));
  }
  log_.add_anchor();
}

Client::~Client() {
  set_tracing(false);
  // A forced flush loses the times of kernels that still run, so they get a moment to finish.
  const int64_t give_up_ns = monotonic_ns() + kLongestDrainNs;
  for (flush(0); pool->lent_count() > lent_at_start_ && monotonic_ns() < give_up_ns; flush(0)) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  flush(kForcedFlush);
  log_.add_anchor();
  add_relaxed(log_.status.unreturned_buffers, std::max(0, pool->lent_count() - lent_at_start_));
  receiver = nullptr;
  library_.set_thread_id_type(earlier_thread_id_type_);
}

void Client::set_tracing(bool wanted) {
  watch_for_silence();
  if (wanted && !tracing_ && !broken_) {
    log_.add_anchor();
    tracing_ = true;
    enable_kinds();
  }
  if (tracing_ && (!wanted || broken_)) {
    tracing_ = false;
    for (const Kind kind : kNeededKinds) library_.disable(kind);
    library_.disable(Kind::kSync);
  }
}

int64_t Client::keep_up() {
  if (monotonic_ns() >= next_flush_ns_) {
    if (tracing_ || pool->lent_count() > lent_at_start_) flush(0);
    if (period_ns_ < kPeriodNs || log_.records_written() != anchored_records_) log_.add_anchor();
    anchored_records_ = log_.records_written();
    watch_for_silence();
    watch_for_stall();
    // CUPTI has run out of device memory for timestamps, and would go on taking more.
    if (log_.untimed_streak() >= kMostUntimedKernels) {
      store_relaxed(log_.status.timing_lost, 1);
      broken_ = true;
      set_tracing(false);
    }
    next_flush_ns_ = monotonic_ns() + period_ns_;
    period_ns_ = std::min(2 * period_ns_, kPeriodNs);
  }
  return next_flush_ns_ - monotonic_ns();
}

bool Client::succeeded(Result result) {
  if (result != kSuccess) {
    store_relaxed(log_.status.error, result);
    broken_ = true;
  }
  return result == kSuccess;
}

void Client::enable_kinds() {
  for (const Kind kind : kNeededKinds) {
    if (!succeeded(library_.enable(kind))) return;
  }
  library_.enable(Kind::kSync);
  mute_chatty_calls();
}

// Enabling a kind enables all of its calls again, so this follows each time.
void Client::mute_chatty_calls() {
  if (!library_.enable_driver_call || !library_.enable_runtime_call) return;
  for (uint32_t call : log_.chatty_calls(Domain::kDriver)) library_.enable_driver_call(call, 0);
  for (uint32_t call : log_.chatty_calls(Domain::kRuntime)) library_.enable_runtime_call(call, 0);
}

void Client::flush(uint32_t flags) {
  library_.flush_all(flags);
  if (flags == kForcedFlush) log_.forget_untimed();
}

// Another tool can take the callbacks without a word, and then nothing more arrives.
void Client::watch_for_silence() {
  const int32_t step = log_.recorder.step();
  if (log_.records_written() != records_heard_ || pool->lent_count() > lent_at_start_) {
    records_heard_ = log_.records_written();
    silent_steps_ = 0;
  } else if (tracing_ && records_heard_ && step > last_step_) {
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
  if (progress() != progress_ || pool->lent_count() <= lent_at_start_) {
    forced_in_this_stall_ &= progress() == progress_;
    progress_ = progress();
    progressed_ns_ = monotonic_ns();
  } else if (!forced_in_this_stall_ && monotonic_ns() - progressed_ns_ >= stall_ns_) {
    flush(kForcedFlush);
    forced_in_this_stall_ = true;
    progress_ = progress();
  }
}

}  // namespace rankscope::cupti
