// A rank's steps as a chain of events, with the waiting between them. The columns are those of
// `Timeline` and `Waits` in rankscope/core/timing/timeline.py, and all hold i8.
#pragma once

#include <cstddef>
#include <utility>

#include "parsers/rings/column.h"

namespace rankscope::rings {

struct CallColumns {
  Column collectives;
  Column lead;   // from when the rank reached each until the last rank did, or -1
  Column error;  // the most by which that is off
};

struct EventColumns {
  Column time, row, column, place;
  Column held_until;  // the rank stood still from `time` until then
};

struct WaitColumns {
  Column row, after, arrival;
};

// Over the steps from `starts` to `ends`. Returns the numbers of events and of waits. There must be
// room for an event for each call, each step and one more, and for a wait for each call.
std::pair<size_t, size_t> make_timeline(const CallColumns& calls, Column starts, Column ends,
                                        const EventColumns& events, const WaitColumns& waits);

}  // namespace rankscope::rings
