// Prints, for each round, the nanoseconds of a ring write and of a bare clock read plus store.
#include <cstdio>
#include <vector>

#include "recorder/recorder.h"

using namespace rankscope;

namespace {

constexpr int kRounds = 400, kWrites = 100'000;
constexpr size_t kCapacity = 1 << 15;

template <class Write>
double nanoseconds_each(Write&& write) {
  const int64_t start = read_clock_ns(CLOCK_MONOTONIC);
  for (int index = 0; index < kWrites; ++index) write(index);
  return static_cast<double>(read_clock_ns(CLOCK_MONOTONIC) - start) / kWrites;
}

}  // namespace

int main(int, char** arguments) {
  Recorder& recorder = Recorder::create(arguments[1], kDefaultDumpBytes);
  std::vector<Tick> plain(kCapacity);
  for (int round = 0; round < kRounds; ++round) {
    const double bare =
        nanoseconds_each([&](int at) { store_relaxed(plain[at % kCapacity], now()); });
    const double ring = nanoseconds_each([&](int at) {
      recorder.spans.push(SpanRecord{now(), 0, 1, 2, 3, at, SpanKind::kUser, {}});
    });
    std::printf("%f %f\n", ring, bare);
  }
}
