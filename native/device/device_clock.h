// Puts the device's times on the host's monotonic clock, without ever waiting for the device.
//
// A device times its events exactly, but only against each other. Each event was reached after it
// was last seen unreached, and before it was first seen reached, which bounds the clocks' offset.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

namespace rankscope {

class DeviceClock {
 public:
  // All in nanoseconds. The result lies between `earliest` and `latest`.
  int64_t host_time(int64_t device_time, int64_t earliest, int64_t latest) {
    Bounds offset{earliest - device_time, latest - device_time, latest};
    if (known_) {
      const int64_t drift = (latest - known_->at) / kNanosecondsPerNanosecondOfDrift;
      const int64_t low = std::max(offset.low, known_->low - drift);
      const int64_t high = std::min(offset.high, known_->high + drift);
      if (low <= high) offset = {low, high, latest};  // else a clock has jumped
    }
    known_ = offset;
    return device_time + offset.low + (offset.high - offset.low) / 2;
  }

 private:
  static constexpr int64_t kNanosecondsPerNanosecondOfDrift = 5000;  // 200 ppm

  struct Bounds {
    int64_t low;
    int64_t high;
    int64_t at;
  };

  std::optional<Bounds> known_;
};

}  // namespace rankscope
