// How long a rank may have waited in each step, going by its own record alone.
#pragma once

#include <cstddef>

#include "parsers/rings/column.h"

namespace rankscope::rings {

// For the steps from `starts` to `ends` (i8), fills in (i8):
//   `open`   the time in which any call was open
//   `still`  the time from the rank's last call or step until the end of a call
//   `summed` the lengths of its calls added up, however they overlap
// Returns how many calls in those steps have no end.
size_t time_in_calls(Column collectives, Column starts, Column ends, Column open, Column still,
                     Column summed);

}  // namespace rankscope::rings
