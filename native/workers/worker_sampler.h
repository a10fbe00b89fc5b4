// Samples the Python stacks of a rank's DataLoader workers into the rank's own dump.
//
// It has its own thread, and not the heartbeat's: a read waits for as long as the worker is stuck
// in a page fault, as on a stalled network filesystem.
#pragma once

#include <sys/types.h>

#include <vector>

namespace rankscope {

// Replaces the list of workers, and writes into the active recorder. Needs the GIL.
// False if their stacks cannot be read here.
bool sample_workers(const std::vector<pid_t>& pids);

}  // namespace rankscope
