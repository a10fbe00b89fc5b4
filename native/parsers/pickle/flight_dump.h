// What a Flight Recorder dump holds, in the same form for every version of its format.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "parsers/pickle/document.h"

namespace rankscope::pickle {

enum class EntryState : uint8_t { kUnknown, kScheduled, kStarted, kCompleted };

// Mirrored by ENTRY in rankscope_flight_recorder/readers/torch_dumps/dump.py. -1: not in the dump.
struct FlightEntry {
  int64_t record_id = -1;
  int64_t created = -1;
  int64_t collective_seq = -1;
  int64_t p2p_seq = 0;
  // These index the FlightDump's lists of the same names.
  int32_t group = 0;
  int32_t signature = 0;
  int32_t stack = 0;
  int32_t thread = 0;
  EntryState state = EntryState::kUnknown;
  bool retired = false;
  bool start_timed = false;
  bool is_p2p = false;
  uint8_t padding[4] = {};
};
static_assert(sizeof(FlightEntry) == 56);

// Each string is a record whose fields end with a NUL, so that Python can use it as a cache key
// and decodes only what no other rank's dump had.
struct FlightDump {
  std::vector<FlightEntry> entries;
  std::vector<std::string> groups;      // pg_id, name, description
  std::vector<std::string> signatures;  // name, input sizes and dtypes, output sizes and dtypes
  std::vector<std::string> stacks;      // function, file and line of each frame
  std::vector<std::string> threads;     // id, name
  std::vector<std::string> configs;     // name, description, ranks
  // pg_id, then the last enqueued, started and completed
  std::vector<std::tuple<int64_t, int64_t, int64_t, int64_t>> statuses;
  bool has_statuses = false;
  int64_t longest_timeout_ms = 0;
  std::string versions;  // of the format, of the communication library
};

// Throws Refused if the document is no Flight Recorder dump.
FlightDump read_flight_dump(const Document& document);

}  // namespace rankscope::pickle
