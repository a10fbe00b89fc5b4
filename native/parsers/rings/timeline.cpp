#include "parsers/rings/timeline.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "parsers/rings/collective.h"

namespace rankscope::rings {
namespace {

constexpr int64_t kUnknown = -1;
constexpr size_t kFewestToTell = 4;
constexpr double kClearlySteadier = 0.8;

// When a collective was reached, reached by all, and left.
struct Call {
  int64_t row, reached, arrival, left;
};

struct Event {
  int64_t time, row;
  bool operator<(const Event& other) const { return time < other.time; }
};

// The rank may have stood still for a call, from an event on.
struct Standstill {
  const Call* call;
  size_t after;
  int64_t until;
  size_t place;  // of the call in its step
};

std::vector<Call> timed_calls(const CallColumns& columns) {
  std::vector<Call> calls;
  calls.reserve(columns.collectives.size);
  DeviceBacklog backlog;
  for (size_t row = 0; row < columns.collectives.size; ++row) {
    const Collective& call = collective_at(columns.collectives, row);
    const auto lead = columns.lead.get<int64_t>(row);
    int64_t arrival = lead == kUnknown ? kUnknown : sum(call.reached(), lead);
    const int64_t left = call.end > 0 ? call.end : arrival;
    if (arrival > sum(left, columns.error.get<int64_t>(row))) arrival = kUnknown;
    const int64_t reached = backlog.waits_from(call);
    if (reached > 0 && call.state != Collective::kFailed) {
      calls.push_back({static_cast<int64_t>(row), reached, std::min(arrival, left), left});
    }
  }
  return calls;
}

// At one moment, the start comes first, then calls, then the end of a step.
std::vector<Event> events_between(int64_t first, int64_t last, const std::vector<Call>& calls,
                                  Column step_ends) {
  std::vector<Event> events{{first, kUnknown}};
  events.reserve(1 + calls.size() + step_ends.size);
  for (const Call& call : calls) {
    if (first <= call.reached && call.reached <= last) events.push_back({call.reached, call.row});
  }
  const size_t before_ends = events.size();
  for (size_t step = 0; step < step_ends.size; ++step) {
    const auto end = step_ends.get<int64_t>(step);
    if (first <= end && end <= last) events.push_back({end, kUnknown});
  }
  const auto middle = events.begin() + before_ends;
  if (std::is_sorted(events.begin(), middle) && std::is_sorted(middle, events.end())) {
    std::inplace_merge(events.begin(), middle, events.end());
  } else {
    std::stable_sort(events.begin(), events.end());
  }
  return events;
}

void write_events(const std::vector<Event>& events, Column starts, Column ends,
                  const EventColumns& columns) {
  size_t step = 0;
  int64_t place = 0;
  for (size_t index = 0; index < events.size(); ++index) {
    const auto [time, row] = events[index];
    while (step + 1 < ends.size && ends.get<int64_t>(step) < time) ++step;
    const bool is_in_step = time > starts.get<int64_t>(step);
    columns.time.set(index, time);
    columns.row.set(index, row);
    columns.column.set(index, is_in_step ? static_cast<int64_t>(step) : kUnknown);
    columns.place.set(index, place);
    columns.held_until.set(index, time);
    place = row == kUnknown ? 0 : place + 1;
  }
}

// The last event that is not later than `time`. It is usually at or just after the `guess`.
size_t event_at(const std::vector<Event>& events, int64_t time, size_t guess) {
  for (size_t index = guess; index < guess + 3 && events[index].time <= time; ++index) {
    if (index + 1 == events.size() || events[index + 1].time > time) return index;
  }
  return std::upper_bound(events.begin() + 1, events.end(), Event{time, 0}) - events.begin() - 1;
}

int64_t time_following(const std::vector<Event>& events, size_t index) {
  return events[std::min(index + 1, events.size() - 1)].time;
}

std::vector<Standstill> standstills(const std::vector<Call>& calls,
                                    const std::vector<Event>& events, int64_t last, Column places) {
  std::vector<Standstill> found;
  found.reserve(calls.size());
  size_t own = 0;
  for (const Call& call : calls) {
    if (call.reached < events[0].time || call.left > last || call.left < call.reached) continue;
    const int64_t surely_open = surely_open_until(call.reached, call.left);
    const int64_t open_until = call.arrival == kUnknown ? surely_open : call.arrival;
    own = event_at(events, call.reached, own);
    const size_t after = open_until > call.reached ? event_at(events, open_until - 1, own) : own;
    const int64_t following = time_following(events, after);
    // If the rank went on to other calls, it is only sure to have waited until the others came.
    const bool went_on = events[after].time > call.reached || following < surely_open;
    const int64_t until = std::min(went_on ? open_until : call.left, following);
    found.push_back({&call, after, until, static_cast<size_t>(places.get<int64_t>(own))});
  }
  return found;
}

// For each place in a step, the distances of its values from their mean, added up.
template <typename Value>
std::vector<double> spreads(const std::vector<Standstill>& standstills,
                            const std::vector<size_t>& counts, Value value) {
  std::vector<double> means(counts.size()), distances(counts.size());
  for (const Standstill& still : standstills) means[still.place] += value(still);
  for (size_t place = 0; place < counts.size(); ++place) {
    means[place] /= std::max<size_t>(counts[place], 1);
  }
  for (const Standstill& still : standstills) {
    distances[still.place] += std::fabs(value(still) - means[still.place]);
  }
  return distances;
}

// At which places the calls ran beside the rank's work, as all but the last of DDP's buckets do.
//
// Nothing records whether the caller waited. But if it did, its next event follows the end of the
// call at a steady distance from step to step, and if not, it follows the event before.
std::vector<bool> places_that_overlap_work(const std::vector<Standstill>& standstills,
                                           const std::vector<Event>& events) {
  std::vector<size_t> counts;
  for (const Standstill& still : standstills) {
    counts.resize(std::max(counts.size(), still.place + 1));
    counts[still.place] += 1;
  }
  const auto since_event = spreads(standstills, counts, [&](const Standstill& still) {
    return static_cast<double>(
        difference(time_following(events, still.after), events[still.after].time));
  });
  // A call whose others had come long before holds nothing up, and tells nothing either.
  const auto since_end = spreads(standstills, counts, [&](const Standstill& still) {
    const int64_t end = std::max(still.until, events[still.after].time);
    return static_cast<double>(difference(time_following(events, still.after), end));
  });
  std::vector<bool> overlaps(counts.size());
  for (size_t place = 0; place < counts.size(); ++place) {
    overlaps[place] =
        counts[place] >= kFewestToTell && since_event[place] < kClearlySteadier * since_end[place];
  }
  return overlaps;
}

}  // namespace

std::pair<size_t, size_t> make_timeline(const CallColumns& columns, Column starts, Column ends,
                                        const EventColumns& chain, const WaitColumns& waits) {
  if (!ends.size) return {0, 0};
  const auto first = starts.get<int64_t>(0), last = ends.get<int64_t>(ends.size - 1);
  const std::vector<Call> calls = timed_calls(columns);
  const std::vector<Event> events = events_between(first, last, calls, ends);
  write_events(events, starts, ends, chain);
  const std::vector<Standstill> possible = standstills(calls, events, last, chain.place);
  const std::vector<bool> overlaps = places_that_overlap_work(possible, events);
  size_t count = 0;
  for (const auto& [call, after, until, place] : possible) {
    if (overlaps[place]) continue;
    chain.held_until.set(after, std::max(until, chain.held_until.get<int64_t>(after)));
    waits.row.set(count, call->row);
    waits.after.set(count, static_cast<int64_t>(after));
    waits.arrival.set(count++, call->arrival);
  }
  return {events.size(), count};
}

}  // namespace rankscope::rings
