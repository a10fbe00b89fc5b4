// Sorts a rank's collectives into kinds: rows that differ only in their times, number and step.
#pragma once

#include <cstdint>
#include <tuple>
#include <vector>

#include "parsers/rings/column.h"

namespace rankscope::rings {

// KIND_FACTS in rankscope/core/model/outline.py.
struct Kind {
  int64_t count;
  int64_t first_row, last_row, last_to_end;
  int64_t latest_end;
  int64_t longest;  // from being reached to its end
};

// Gives each row its kind (u4), and its seq (i8) and step (i8) less those of the kind's first row.
std::vector<Kind> sort_into_kinds(Column collectives, Column kinds, Column seqs, Column steps);

// The distinct operations and states of some collectives, and all flags that any of them has.
std::tuple<std::vector<int>, std::vector<int>, int> codes_in(Column collectives);

// Hands out the rows by the part that their kind belongs to, or to none if that is negative: their
// indexes (i4), and their seqs (i8) from what `sort_into_kinds` gave.
void split(Column kinds, Column seqs, const std::vector<int32_t>& part_of_kind,
           const std::vector<int64_t>& first_seqs, const std::vector<Column>& indexes_of_parts,
           const std::vector<Column>& seqs_of_parts);

// Whether the values of these rows' kinds equal those `agreed` (i4) so far. It fills in the agreed
// values that are negative. An index beyond the table stands for no row.
bool agree(Column agreed, Column indexes, Column kinds, const std::vector<int32_t>& value_of_kind);

}  // namespace rankscope::rings
