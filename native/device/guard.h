// Events and streams of any torch device, through its c10::impl::DeviceGuardImplInterface.
//
// torch.Event holds the GIL while it queries, so a query that blocks would stop training.
// tests/native/torch_abi_check.cpp asserts these mirrors against torch's headers.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace rankscope::torch_abi {

struct Device {
  static constexpr int8_t kCpu = 0, kCuda = 1;

  int8_t type;
  int8_t index;
};

struct Stream {
  Device device;
  int64_t id;
};

using Event = void*;  // null until it is first recorded
inline constexpr int kEventWithTiming = 1;
inline constexpr int64_t kDefaultStream = 0;

// Places in the interface's vtable. torch inserts methods between releases, so they are measured.
struct GuardSlots {
  // No release has moved the first six.
  static constexpr int kExchangeDevice = 1, kSetDevice = 3, kUncheckedSetDevice = 4;

  int get_stream;
  int record;
  int query_event;
  int query_stream;
  int elapsed_time;
};

// Stands in for the guard of a device type that nothing uses, and notes which slots torch calls.
class GuardProbe {
 public:
  // Throws std::runtime_error if that type has a guard.
  explicit GuardProbe(int8_t unused_type);
  void remove();
  // Forgets the calls so far. Each later one returns this value.
  void answer(int64_t value);
  std::vector<int> slots_called() const;

 private:
  const int8_t type_;
};

// Whether this thread's work on a CUDA device would go into a graph. Nothing if we cannot tell.
std::optional<bool> cuda_is_capturing();

// Every call may block, and throws what torch throws.
class DeviceGuard {
 public:
  // Throws std::runtime_error if the device's type has no guard.
  DeviceGuard(Device device, const GuardSlots& slots);

  Device device() const { return device_; }
  // A new thread must do this first, or CUDA makes a context on GPU 0.
  void enter_thread() const;
  Stream current_stream() const;
  void record(Event& event, int64_t stream) const;
  bool is_reached(Event event) const;
  bool is_idle(int64_t stream) const;
  // While another library captures a blocking stream, any use of the default one spoils that.
  bool may_use_default_stream() const;
  int64_t nanoseconds_between(Event first, Event second) const;

  // A backend completes a call's future on the stream that runs the call, which records an event
  // there. That is how we learn the stream, without keeping the `Work` and with it its tensors.
  void start_noticing_streams() const;
  // The stream of the last event that others recorded on this thread since the previous call.
  static std::optional<int64_t> take_noticed_stream();

 private:
  template <class Result, class... Arguments>
  Result call(int slot, Arguments... arguments) const {
    return reinterpret_cast<Result (*)(void*, Arguments...)>(methods_[slot])(guard_, arguments...);
  }

  const Device device_;
  const GuardSlots slots_;
  void* const guard_;
  void* const* const methods_;
};

}  // namespace rankscope::torch_abi
