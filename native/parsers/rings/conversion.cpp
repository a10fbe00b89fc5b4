#include "parsers/rings/conversion.h"

#include <algorithm>

#include "parsers/rings/numbering.h"

namespace rankscope::rings {
namespace {

// All columns of so many rows are handled together, while those rows are in the first-level cache.
constexpr size_t kBlockRows = 128;

template <typename T>
void copy_as(Column source, Column target, size_t begin, size_t end) {
  for (size_t row = begin; row < end; ++row) target.set(row, source.get<T>(row));
}

void copy(Column source, Column target, size_t begin, size_t end) {
  switch (source.value_bytes) {
    case 1:
      return copy_as<uint8_t>(source, target, begin, end);
    case 2:
      return copy_as<uint16_t>(source, target, begin, end);
    case 4:
      return copy_as<uint32_t>(source, target, begin, end);
    case 8:
      return copy_as<uint64_t>(source, target, begin, end);
  }
}

void number(Column source, Column target, size_t begin, size_t end, Numbering<1>& numbering) {
  for (size_t row = begin; row < end; ++row) {
    target.set(row, numbering.number({source.get<uint32_t>(row)}));
  }
}

}  // namespace

std::vector<std::vector<uint32_t>> convert(size_t rows, const std::vector<ColumnPair>& copies,
                                           const std::vector<ColumnPair>& ticks,
                                           const TickClock& clock,
                                           const std::vector<ColumnPair>& ids) {
  std::vector<Numbering<1>> numberings(ids.size());
  for (size_t begin = 0; begin < rows; begin += kBlockRows) {
    const size_t end = std::min(begin + kBlockRows, rows);
    for (const auto& [source, target] : ticks) clock.convert(source, target, begin, end);
    for (const auto& [source, target] : copies) copy(source, target, begin, end);
    for (size_t index = 0; index < ids.size(); ++index) {
      number(ids[index].first, ids[index].second, begin, end, numberings[index]);
    }
  }
  std::vector<std::vector<uint32_t>> distinct(ids.size());
  for (size_t index = 0; index < ids.size(); ++index) {
    for (const auto& key : numberings[index].keys()) {
      distinct[index].push_back(static_cast<uint32_t>(key[0]));
    }
  }
  return distinct;
}

void look_up(size_t rows, const std::vector<Column>& columns,
             const std::vector<std::vector<int32_t>>& lists) {
  for (size_t begin = 0; begin < rows; begin += kBlockRows) {
    const size_t end = std::min(begin + kBlockRows, rows);
    for (size_t index = 0; index < columns.size(); ++index) {
      const Column column = columns[index];
      const std::vector<int32_t>& list = lists.at(index);
      for (size_t row = begin; row < end; ++row) {
        column.set(row, list.at(column.get<uint32_t>(row)));
      }
    }
  }
}

}  // namespace rankscope::rings
