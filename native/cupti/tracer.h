// Traces the GPU into the active recorder while detail is on.
//
// A thread of its own talks to CUPTI. The job waits for it only briefly, so a wedged driver
// costs that thread and nothing more.
#pragma once

#include <cstdint>

namespace rankscope::cupti {

// The caller serialises these. False if another tool has subscribed to CUPTI. Throws
// std::runtime_error if CUPTI cannot be used, and std::length_error if the dump has no room.
bool attach(int64_t stall_ns);
// Hands CUPTI back, for good or until the next `attach`.
void detach();

}  // namespace rankscope::cupti
