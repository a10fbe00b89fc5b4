// Follows how far the device has come, with events on its streams: marks.
//
// The host only records events. One thread of ours queries them and writes what was reached into
// the dump, and another places a mark when the host has not for a while. Either may block in the
// driver for ever, so nothing waits for them, and no lock is held across a call to the device.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>

#include "device/device_clock.h"
#include "device/guard.h"
#include "recorder/collective_log.h"

namespace rankscope {

enum class MarkKind : uint32_t {  // as in core/model/device_marks.py
  kStep,
  kProbe,
  kCallBegin,
  kCallEnd,
  kBackendEnd,
  kBegin,
  kEnd,
};

// Consecutive records that share their marks: one call, or those of a graph's replay.
struct CallRange {
  CollectiveLog* log = nullptr;
  RecordId first = 0;
  RecordId last = 0;
};

class DeviceProgress {
 public:
  // Replaces the current one. Throws std::exception.
  static void start(Recorder& recorder, torch_abi::Device device,
                    const torch_abi::GuardSlots& slots);
  // Gives the polling thread a moment for a last look.
  static void stop();
  // Null unless marks can be placed now: not while a graph is captured, nor in a forked child.
  static DeviceProgress* current();
  // Also while a graph is captured.
  static bool follows(torch_abi::Device device);
  // Calls nest. `pause` gives a query that is under way a moment to end.
  static void pause();
  static void resume();

  // These may block while the launch queue is full, so call them without the GIL. They never throw.
  void mark(MarkKind kind, uint64_t label, StackId stack);
  void begin_calls(const CallRange& calls);
  // On the stream where the backend ran them, if it showed that since `begin_calls`.
  void end_backend_calls(const CallRange& calls);
  // On the current stream.
  void end_calls(const CallRange& calls);

 private:
  struct Pending {
    torch_abi::Event event;
    RecordId mark;
    MarkKind kind;
    CallRange calls;
    int64_t queued_ns;
    std::atomic<bool> is_recorded{false};

    Pending(torch_abi::Event event, RecordId mark, MarkKind kind, const CallRange& calls);
  };

  struct Queue {
    std::deque<Pending> marks;
    int64_t last_queued_ns = 0;
    // Only for the polling thread:
    int64_t last_unreached_ns = 0;
    Tick last_reached = 0;
  };

  DeviceProgress(Recorder& recorder, torch_abi::Device device, const torch_abi::GuardSlots& slots);

  template <class Work>
  void contain(Work work);
  template <class Work>
  void repeat(int64_t period_ns, Work work);
  bool place(int64_t stream, MarkKind kind, uint64_t label, StackId stack, const CallRange& calls);
  void place_end(int64_t stream, const CallRange& calls);
  void poll();
  bool advance(Queue& queue);
  Tick time_of(torch_abi::Event& event, int64_t earliest_ns);
  void probe();

  Recorder& recorder_;
  Ring& ring_;
  const torch_abi::DeviceGuard guard_;
  std::atomic<bool> is_running_{true};
  std::atomic<bool> has_worked_{false};
  std::atomic<uint64_t> rounds_{0};

  std::mutex mutex_;
  std::map<int64_t, Queue> queues_;  // by stream; never erased from
  std::vector<torch_abi::Event> spare_events_;

  // Only for the polling thread:
  DeviceClock clock_;
  torch_abi::Event reference_ = nullptr;
  int64_t reference_device_ns_ = 0;
};

}  // namespace rankscope
