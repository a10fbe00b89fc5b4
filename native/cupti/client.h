// Our time as CUPTI's one activity client, from taking over its callbacks to letting them go.
// One thread uses it, and holds no lock meanwhile: any call may block on a wedged driver.
//
// Tracing goes by windows. A kernel that runs while its kind is switched off gets the time of the
// next switch as its end. So a window closes in two steps: launches are no longer traced at once,
// and kernels once those of the window have ended. The reader drops the kernels in between.
#pragma once

#include "cupti/activity_log.h"
#include "cupti/tracer.h"

namespace rankscope::cupti {

class Client {
 public:
  // Once `is_abandoned`, another profiler has CUPTI, and this changes nothing in it any more.
  Client(const Library& library, ActivityLog& log, const Limits& limits,
         const std::atomic<bool>& is_abandoned);
  Client(const Client&) = delete;

  void set_tracing(bool wanted);
  // Flushes if that is due. Returns the nanoseconds until it is due again.
  int64_t keep_up();
  // Collects what is outstanding, and leaves CUPTI as it found it.
  void leave(WindowEnd cause);

 private:
  template <class Function, class... Arguments>
  Result call(Function function, Arguments... arguments) {
    return is_abandoned_ ? kSuccess : function(arguments...);
  }

  bool succeeded(Result result);
  bool holds_buffers() const;
  void flush(uint32_t flags);
  void open_or_close(WindowEnd cause);
  void open_window();
  void close_window(WindowEnd cause);
  void switch_off();
  void watch_closing_window();
  void watch_budget();
  void watch_for_silence();
  void watch_for_stall();

  const Library library_;
  ActivityLog& log_;
  const Limits limits_;
  const std::atomic<bool>& is_abandoned_;
  int earlier_thread_id_type_ = 0;
  int lent_at_start_;
  bool broken_ = false;
  bool wanted_ = false;

  RecordId open_ = 0;
  RecordId closing_ = 0;
  bool has_chosen_buffers_ = false;
  int64_t close_by_ns_ = 0;

  struct Budget {
    int32_t step;
    uint64_t first_event;
    int64_t counted_until_ns;
    int64_t spent_ns;
    bool is_spent;
  } budget_{};

  int64_t period_ns_;
  int64_t next_flush_ns_ = 0;
  uint64_t anchored_records_ = 0;

  int32_t last_step_;
  uint64_t records_heard_;
  uint64_t silent_steps_ = 0;

  uint64_t progress_ = 0;
  int64_t progressed_ns_ = 0;
  bool forced_in_this_stall_ = false;
};

}  // namespace rankscope::cupti
