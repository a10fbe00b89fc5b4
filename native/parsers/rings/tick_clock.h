// Turns ticks into nanoseconds, piece by piece between anchors.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <vector>

#include "parsers/rings/column.h"

namespace rankscope::rings {

class TickClock {
 public:
  // Each anchor's `ticks` count from `first_tick`, and its `elapsed` time from `first_time`.
  TickClock(uint64_t first_tick, int64_t first_time, const std::vector<double>& ticks,
            const std::vector<double>& elapsed)
      : origin(first_time), first_tick_(first_tick) {
    std::map<double, double> anchors{{0, 0}};
    for (size_t index = 0; index < ticks.size(); ++index) {
      anchors.emplace_hint(anchors.end(), ticks[index], elapsed.at(index));
    }
    for (const auto& [tick, time] : anchors) {
      ticks_.push_back(tick);
      elapsed_.push_back(time);
    }
  }

  int64_t time(uint64_t tick) const {
    int64_t time;
    convert({reinterpret_cast<char*>(&tick), 1, 0, sizeof tick},
            {reinterpret_cast<char*>(&time), 1, 0, sizeof time}, 0, 1);
    return time;
  }

  void convert(Column ticks, Column times, size_t begin, size_t end) const {
    const uint64_t first_tick = first_tick_;
    const int64_t first_time = origin;
    Piece piece{0, 0, 0, 0, 0};
    for (size_t row = begin; row < end; ++row) {
      const auto tick = ticks.get<uint64_t>(row);
      if (!tick) {
        times.set(row, kUnknown);
        continue;
      }
      const auto since = static_cast<double>(static_cast<int64_t>(tick - first_tick));
      if (since < piece.from || since >= piece.until) piece = piece_at(since);
      double elapsed = piece.elapsed + piece.rate * (since - piece.tick);
      if (!(std::fabs(elapsed) < kLimit)) elapsed = std::copysign(kLimit, elapsed);
      times.set(row, first_time + static_cast<int64_t>(elapsed + std::copysign(0.5, elapsed)));
    }
  }

  int64_t origin;  // the time of the first tick

 private:
  static constexpr int64_t kUnknown = -1;
  static constexpr double kLimit = 0x1p61;

  struct Piece {
    double from, until, tick, elapsed, rate;
  };

  // Beyond the anchors, time goes on at the average rate.
  Piece piece_at(double since) const {
    const double average = ticks_.back() > 0 ? elapsed_.back() / ticks_.back() : 1;
    const size_t next = std::upper_bound(ticks_.begin(), ticks_.end(), since) - ticks_.begin();
    if (next == 0) return {-HUGE_VAL, ticks_[0], ticks_[0], elapsed_[0], average};
    const double tick = ticks_[next - 1], elapsed = elapsed_[next - 1];
    if (next == ticks_.size()) return {tick, HUGE_VAL, tick, elapsed, average};
    return {tick, ticks_[next], tick, elapsed, (elapsed_[next] - elapsed) / (ticks_[next] - tick)};
  }

  uint64_t first_tick_;
  std::vector<double> ticks_, elapsed_;
};

}  // namespace rankscope::rings
