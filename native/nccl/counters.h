// Learns which collectives have finished from the counters that torch's watchdog keeps for each
// group. It makes no CUDA call, and needs no GIL, so it also works while the job holds that.
//
// Whenever the counters cannot be trusted the group's progress is unknown, and never unfinished.
#pragma once

#include <string>

#include "recorder/collective_log.h"

namespace rankscope::nccl {

// c10d::dump_nccl_trace_json
using StatusDump = std::string (*)(bool with_collectives, bool only_active);

// Throws std::runtime_error if this torch has no such function.
StatusDump find_status_dump();

// Throws std::system_error if the thread cannot start.
void start_counters(CollectiveLog& log, StatusDump dump);
void stop_counters();

// `backend` and `number` are torch's own, for the group and for this call. The number differs from
// ours: torch gives one to a whole coalesced batch, and one to each call that a graph captures.
// False if a graph captured the call. Replays are not counted, so the counters then fall behind.
bool follow_collective(RecordId id, uint64_t backend, int64_t number);
// From now on `follow_native_call` asks `source` for the numbers of the group's calls. The group
// must keep `source.object` alive.
struct NumberSource {
  uint64_t backend;
  void* object;
  uint64_t (*last_number)(void* object);
};
void set_number_source(RecordId group, const NumberSource& source);
// For a call that no graph captures, once the backend has it. Does nothing without a source.
void follow_native_call(RecordId id, RecordId group);
// Takes a last reading. Whatever the group has open or issues later is unknown.
void abandon_group(RecordId group);
// Before the job aborts a group. Its kernels then exit, and would count as finished.
void abort_group(RecordId group);
// Whether torch lists the backend at all, which it does from its first call on. Only while paused.
bool is_counted(uint64_t backend);

// torch reads its table of groups without a lock, so nobody may look while it adds an entry.
// Pausing waits for a reading in progress.
void pause_counters(bool paused);

}  // namespace rankscope::nccl
