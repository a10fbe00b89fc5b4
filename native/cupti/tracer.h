// Traces the GPU into the active recorder while detail is on.
//
// A thread of its own talks to CUPTI. The job waits for it only briefly, so a wedged driver
// costs that thread and nothing more.
#pragma once

#include <cstdint>

namespace rankscope::cupti {

struct Limits {
  int64_t stall_ns;     // with no progress for so long, withheld records are fetched
  int64_t window_ns;    // the longest that one step is traced
  int64_t drain_ns;     // the longest that `detach` lets running kernels finish
  int64_t patience_ns;  // the longest that the job waits for `attach` or `detach`
};

// The caller serialises these. False if a tool has subscribed to CUPTI, unless that tool is known
// to be idle. Throws std::runtime_error if CUPTI cannot be used, and std::length_error if the dump
// has no room.
bool attach(const Limits& limits, bool subscriber_is_idle);
// Opens no more windows until the next `attach`. Unlike `detach`, it waits for no kernel.
void rest();
// Hands CUPTI back, for good or until the next `attach`. False if CUPTI did not answer in time.
bool detach();
// After a `detach` that failed: should our thread wake up, it must not upset the next profiler.
void abandon();

}  // namespace rankscope::cupti
