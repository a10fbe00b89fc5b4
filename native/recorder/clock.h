// Ticks are the cheapest clock that is safe here. Anchors let the reader turn them into time.
#pragma once

#include <time.h>

#include "recorder/dump_format.h"

namespace rankscope {

inline constexpr int64_t kSecond = 1'000'000'000;

extern const bool kTicksAreTsc;

inline int64_t read_clock_ns(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return time.tv_sec * kSecond + time.tv_nsec;
}

inline Tick now() {
#if defined(__x86_64__)
  if (__builtin_expect(kTicksAreTsc, true)) return __builtin_ia32_rdtsc();
#endif
  return read_clock_ns(CLOCK_MONOTONIC);
}

Anchor take_anchor();

}  // namespace rankscope
