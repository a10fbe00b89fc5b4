#include "parsers/rings/time_in_calls.h"

#include <algorithm>
#include <cstdint>
#include <vector>

#include "parsers/rings/collective.h"

namespace rankscope::rings {
namespace {

// A call that the rank reached, or the end of a step.
struct Event {
  int64_t time;
  int64_t end;  // of the call, or 0
  bool operator<(const Event& other) const { return time < other.time; }
};

// Adds up intervals, which come in order and do not overlap, by the steps that they lie in.
class StepTotals {
 public:
  StepTotals(Column starts, Column ends, Column totals)
      : starts_(starts), ends_(ends), totals_(totals) {
    for (size_t step = 0; step < totals.size; ++step) totals.set(step, int64_t{0});
  }

  void add(int64_t from, int64_t until) {
    for (; step_ < totals_.size; ++step_) {
      const auto start = starts_.get<int64_t>(step_), end = ends_.get<int64_t>(step_);
      const int64_t first = std::max(from, start), last = std::min(until, end);
      if (last > first) totals_.set(step_, totals_.get<int64_t>(step_) + (last - first));
      if (until <= end) return;
    }
  }

  // Or amounts, each whole in the step that holds its time.
  void add_at(int64_t time, int64_t amount) {
    while (step_ < totals_.size && ends_.get<int64_t>(step_) <= time) ++step_;
    if (step_ < totals_.size && starts_.get<int64_t>(step_) <= time) {
      totals_.set(step_, totals_.get<int64_t>(step_) + amount);
    }
  }

 private:
  Column starts_, ends_, totals_;
  size_t step_ = 0;
};

std::vector<Event> events_of(Column collectives, Column step_ends) {
  std::vector<Event> events(collectives.size + step_ends.size);
  Event* next = events.data();
  DeviceBacklog backlog;
  size_t step = 0;
  for (size_t row = 0; row < collectives.size; ++row) {
    const Collective& call = collective_at(collectives, row);
    const int64_t reached = backlog.waits_from(call);
    if (reached <= 0 || call.state == Collective::kFailed) continue;
    for (; step < step_ends.size && step_ends.get<int64_t>(step) < reached; ++step) {
      *next++ = {step_ends.get<int64_t>(step), 0};
    }
    *next++ = {reached, call.end > 0 ? call.end : -1};
  }
  for (; step < step_ends.size; ++step) *next++ = {step_ends.get<int64_t>(step), 0};
  events.resize(next - events.data());
  if (!std::is_sorted(events.begin(), events.end())) std::stable_sort(events.begin(), events.end());
  return events;
}

// The last event from `index` on that comes before `time`.
size_t last_before(const std::vector<Event>& events, size_t index, int64_t time) {
  if (index + 1 == events.size() || events[index + 1].time >= time) return index;
  return std::lower_bound(events.begin() + index + 1, events.end(), Event{time, 0}) -
         events.begin() - 1;
}

}  // namespace

size_t time_in_calls(Column collectives, Column starts, Column ends, Column open, Column still,
                     Column summed) {
  if (!ends.size) return 0;
  const std::vector<Event> events = events_of(collectives, ends);
  const auto first = starts.get<int64_t>(0), last = ends.get<int64_t>(ends.size - 1);
  StepTotals open_totals(starts, ends, open), still_totals(starts, ends, still);
  StepTotals sums(starts, ends, summed);
  std::vector<int64_t> still_until(events.size());
  int64_t open_until = 0;
  size_t untimed = 0;
  for (size_t index = 0; index < events.size(); ++index) {
    const auto [time, end] = events[index];
    untimed += end < 0 && time >= first && time < last;
    if (end > time && time > 0) {
      if (end > open_until) open_totals.add(std::max(time, open_until), end);
      open_until = std::max(open_until, end);
      sums.add_at(time, end - time);
      const size_t after = last_before(events, index, surely_open_until(time, end));
      still_until[after] = std::max(still_until[after], end);
    }
    if (still_until[index] && index + 1 < events.size()) {
      still_totals.add(time, std::min(still_until[index], events[index + 1].time));
    }
  }
  return untimed;
}

}  // namespace rankscope::rings
