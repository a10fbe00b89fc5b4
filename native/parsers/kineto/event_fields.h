// Picks the members that we use out of one trace event.
#pragma once

#include <array>
#include <string_view>

#include "parsers/kineto/json_cursor.h"

namespace rankscope::kineto {

// clang-format off
enum Field {
  kPhase, kCategory, kName, kPid, kTid, kTime, kDuration,
  // These lie in "args".
  kGivenName, kCorrelation, kSequenceNumber, kCallStack, kDevice, kStream, kCopiedBytes, kGraph,
  kAllocatedBytes, kTotalAllocated, kTotalReserved, kDeviceType, kDeviceId, kCollectiveNumber,
  // These describe a collective.
  kCollectiveName, kInputDims, kInputType, kDtype, kElementsIn, kElementsOut, kSplitsIn, kSplitsOut,
  kGroupName, kGroupDescription, kGroupRanks, kGroupSize, kGroupStart, kGroupStride, kSource,
  kDestination,
  kFieldCount
};

constexpr std::array<std::string_view, kFieldCount> kFieldKeys = {
  "ph", "cat", "name", "pid", "tid", "ts", "dur",
  "name", "correlation", "Sequence number", "Call stack", "device", "stream", "bytes", "graph id",
  "Bytes", "Total Allocated", "Total Reserved", "Device Type", "Device Id", "Seq",
  "Collective name", "Input Dims", "Input type", "dtype", "In msg nelems", "Out msg nelems",
  "In split size", "Out split size", "Process Group Name", "Process Group Description",
  "Process Group Ranks", "Group size", "Global rank start", "Global rank stride", "Src Rank",
  "Dst Rank",
};
// clang-format on

// Each value as written, or empty.
using EventFields = std::array<std::string_view, kFieldCount>;

Scan read_event(Cursor& cursor, EventFields& fields);

// The length of the invalid event with which `text` starts, or npos if its end is not in sight.
size_t damaged_event_length(std::string_view text, bool ends_file);

// Finds the fields of an invalid event by their keys. False if too little of it is left.
bool salvage_event(std::string_view event, EventFields& fields);

}  // namespace rankscope::kineto
