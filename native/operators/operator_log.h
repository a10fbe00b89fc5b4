// Records operators and backward nodes on all threads. torch calls us only while detail is on, so
// the other steps pay nothing.
#pragma once

namespace rankscope {

// The caller serialises these. The first throws if torch lacks a symbol or the dump has no room.
void start_operators();
void stop_operators();

// Calls nest. A compiler runs operators on fake tensors, which are no work of the job's.
void mute_operators_on_this_thread(bool muted);

}  // namespace rankscope
