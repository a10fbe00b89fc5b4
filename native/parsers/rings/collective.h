// A row of COLLECTIVES in rankscope/core/model/tables.py.
#pragma once

#include <cstdint>

#include "parsers/rings/column.h"

namespace rankscope::rings {

#pragma pack(push, 1)  // numpy need not align it
struct Collective {
  static constexpr uint8_t kFailed = 5;
  static constexpr uint16_t kOnDevice = 4;

  int64_t issued, start, end, seq;
  int32_t group, call, stack, step, thread, peer, tag;
  uint8_t op, state;
  uint16_t flags;

  bool is_on_device() const { return flags & kOnDevice; }
  int64_t reached() const { return !is_on_device() && issued > 0 ? issued : start; }
};
#pragma pack(pop)
static_assert(sizeof(Collective) == 64);

inline const Collective& collective_at(const Column& rows, size_t row) {
  return *reinterpret_cast<const Collective*>(rows.data +
                                              static_cast<ptrdiff_t>(row) * rows.stride);
}

// The times of a damaged file can be anything, and must not overflow.
inline int64_t difference(int64_t later, int64_t earlier) {
  return static_cast<int64_t>(static_cast<uint64_t>(later) - static_cast<uint64_t>(earlier));
}

}  // namespace rankscope::rings
