// Records operators and backward nodes on all threads. torch calls us only while detail is on, so
// the other steps pay nothing.
#pragma once

#include <cstdint>

namespace rankscope {

// The caller serialises these. The first throws if torch lacks a symbol or the dump has no room.
void start_operators();
void stop_operators();

// Calls nest. A compiler runs operators on fake tensors, which are no work of the job's.
void mute_operators_on_this_thread(bool muted);

// To show an operator's arguments, torch copies them, which doubles what recording costs.
// This holds for the step that now begins. A job without steps gets shapes in turns.
void record_shapes(bool on);

// The stack that made an autograd node on this thread, in a recent detailed step. 0 if unknown.
uint32_t stack_of_node(int64_t sequence);

}  // namespace rankscope
