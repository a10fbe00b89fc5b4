// A row of COLLECTIVES in rankscope/core/model/tables.py.
#pragma once

#include <algorithm>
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

inline int64_t sum(int64_t first, int64_t second) {
  return static_cast<int64_t>(static_cast<uint64_t>(first) + static_cast<uint64_t>(second));
}

// A backend's thread may note the end of a call a fifth of it after the caller has gone on.
inline int64_t surely_open_until(int64_t reached, int64_t end) { return end - (end - reached) / 5; }

// A host that waits for other hosts costs nothing while its device has work.
class DeviceBacklog {
 public:
  // From when each of a rank's calls, in their order, can hold it up.
  int64_t waits_from(const Collective& call) {
    if (!call.is_on_device()) return std::max(call.reached(), busy_until_);
    busy_until_ = std::max(busy_until_, int64_t{call.end});
    return call.reached();
  }

 private:
  int64_t busy_until_ = 0;
};

}  // namespace rankscope::rings
