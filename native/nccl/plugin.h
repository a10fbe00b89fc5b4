// NCCL's profiler plugin, which marks our records of collectives as queued, started and done.
// NCCL loads it from this very library, so both share one dump.
#pragma once

#include "recorder/collective_log.h"

namespace rankscope::nccl {

// Null turns the plugin off, and NCCL's reporting with it.
void set_plugin_log(CollectiveLog* log);
// For good, before a CUDA graph is captured. With reports on, NCCL adds a host callback to the
// graph. With reports off, the GPU counts the replays and the host does not, so later reports are
// wrong.
void retire_plugin();
// The communicators that have loaded it.
size_t plugin_communicators();

// Between these two, the tasks that NCCL makes on this thread belong to the call `id`. A send or
// receive that made none is part of a batch, whose tasks come when the batch ends.
void begin_call(RecordId id, int peer_in_group);
void end_call();

}  // namespace rankscope::nccl
