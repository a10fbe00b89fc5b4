// Turns a ring's records into a table's rows.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "parsers/rings/column.h"
#include "parsers/rings/tick_clock.h"

namespace rankscope::rings {

// A source and a target.
using ColumnPair = std::pair<Column, Column>;

// Fills the targets of `copies`, `ticks` and `ids`, which all have `rows` rows. An id becomes its
// position in the list that is returned for its column.
std::vector<std::vector<uint32_t>> convert(size_t rows, const std::vector<ColumnPair>& copies,
                                           const std::vector<ColumnPair>& ticks,
                                           const TickClock& clock,
                                           const std::vector<ColumnPair>& ids);

// Replaces each value of a column by the item at that position of its list.
void look_up(size_t rows, const std::vector<Column>& columns,
             const std::vector<std::vector<int32_t>>& lists);

}  // namespace rankscope::rings
