#include "recorder/clock.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace rankscope {
namespace {

// The kernel tests the TSC for a steady rate and for agreement between cores, and uses it only if
// it passes. We take its word.
bool tsc_is_fit() {
  const char* wanted = std::getenv("RANKSCOPE_CLOCK");
  if (wanted && std::strcmp(wanted, "monotonic") == 0) return false;
  FILE* file = std::fopen("/sys/devices/system/clocksource/clocksource0/current_clocksource", "re");
  if (!file) return false;
  char name[16] = {};
  const bool fit = std::fgets(name, sizeof name, file) && std::strcmp(name, "tsc\n") == 0;
  std::fclose(file);
  return fit;
}

}  // namespace

const bool kTicksAreTsc = tsc_is_fit();

Anchor take_anchor() {
  // Being preempted between the reads would skew the anchor, so the tightest try wins.
  Anchor best{};
  Tick narrowest = ~Tick{0};
  for (int attempt = 0; attempt < 5; ++attempt) {
    const Tick before = now();
    const int64_t monotonic = read_clock_ns(CLOCK_MONOTONIC);
    const Tick after = now();
    const int64_t realtime = read_clock_ns(CLOCK_REALTIME);
    if (const Tick width = now() - before; width < narrowest) {
      narrowest = width;
      best = {kTicksAreTsc ? before + (after - before) / 2 : Tick(monotonic), monotonic, realtime};
    }
  }
  return best;
}

}  // namespace rankscope
