// Our time as CUPTI's one activity client, from taking over its callbacks to letting them go.
// One thread uses it, and holds no lock meanwhile: any call may block on a wedged driver.
#pragma once

#include "cupti/activity_log.h"

namespace rankscope::cupti {

class Client {
 public:
  // With no progress for `stall_ns`, it fetches the records that a hung kernel withholds.
  Client(const Library& library, ActivityLog& log, int64_t stall_ns);
  Client(const Client&) = delete;
  // Collects what is outstanding, and leaves CUPTI as it found it.
  ~Client();

  void set_tracing(bool wanted);
  // Flushes if that is due. Returns the nanoseconds until it is due again.
  int64_t keep_up();

 private:
  bool succeeded(Result result);
  void enable_kinds();
  void mute_chatty_calls();
  void flush(uint32_t flags);
  void watch_for_silence();
  void watch_for_stall();

  const Library library_;
  ActivityLog& log_;
  const int64_t stall_ns_;
  int earlier_thread_id_type_ = 0;
  int lent_at_start_;
  bool broken_ = false;
  bool tracing_ = false;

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
