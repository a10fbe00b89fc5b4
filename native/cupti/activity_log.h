// Decodes CUPTI's buffers into the rings of one dump.
//
// Times stay in CUPTI's unit, which torch.profiler changes, and records stay in the order in which
// they came. core/dump/gpu_records.py converts and joins them.
#pragma once

#include <array>
#include <vector>

#include "cupti/abi.h"
#include "recorder/recorder.h"

namespace rankscope::cupti {

enum class DeviceKind : uint8_t { kKernel, kCopy, kMemset, kSync };  // as in core/model/tables.py

struct DeviceEvent {
  uint64_t start;
  uint64_t end;
  uint64_t bytes;
  uint32_t correlation;
  uint32_t stream;
  StringId name;
  uint16_t graph;
  uint8_t device;
  DeviceKind kind;
};

// What the reader turns into gaps.
struct Status {
  Tick began;
  uint64_t dropped_records;
  uint64_t discarded_buffers;
  uint64_t unreturned_buffers;
  uint64_t silent_steps;
  uint32_t error;
  uint32_t timing_lost;
};

enum class WindowEnd : uint32_t {  // as in core/model/kernel_windows.py
  kScheduled,
  kOverBudget,
  kDetached,
  kTerminated,
};

class ActivityLog {
 public:
  // Throws std::length_error if the dump has no room.
  ActivityLog(Recorder& recorder, const Library& library);

  // Any thread may call this.
  void decode(uint8_t* buffer, size_t valid_bytes);

  // Reads CUPTI's clock between two readings of ours.
  void add_anchor();
  RecordId open_window();
  void close_window(RecordId window, WindowEnd cause);
  // All of its records have been delivered.
  void end_window(RecordId window);

  uint64_t events_written() const { return events_.head(); }
  uint64_t event_capacity() const { return events_.capacity(); }
  uint64_t records_written() const { return events_.head() + calls_.head(); }
  // Kernels without a time since the last that had one.
  uint64_t untimed_streak() const { return untimed_streak_; }
  void forget_untimed() { untimed_streak_ = 0; }

  // Calls that torch makes all the time, and that say nothing about the GPU's work.
  const std::vector<uint32_t>& chatty_calls(Domain domain) const { return names_of(domain).chatty; }

  Recorder& recorder;
  Status& status;

 private:
  struct CallNames {
    std::array<StringId, 2048> recorded{};  // 0 for a call that is left out
    std::vector<uint32_t> chatty;
  };

  const CallNames& names_of(Domain domain) const {
    return domain == Domain::kDriver ? driver_names_ : runtime_names_;
  }

  CallNames read_call_names(Domain domain);
  void add_call(const CallRecord& call, Domain domain);
  template <class Transfer>
  StringId name_of_copy(const Transfer& copy);

  const Library library_;
  Ring& events_;
  Ring& calls_;
  Ring& anchors_;
  Ring& windows_;
  const CallNames driver_names_;
  const CallNames runtime_names_;
  const StringId memset_name_;
  std::array<StringId, 5> sync_names_;
  StringId copy_names_[11][8][8] = {};
  std::atomic<uint64_t> untimed_streak_{0};
};

}  // namespace rankscope::cupti
