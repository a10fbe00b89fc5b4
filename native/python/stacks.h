// The Python stack of the calling thread, for any source.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "recorder/recorder.h"

namespace rankscope {

// Needs no GIL. 0 on a thread that runs no Python code.
StackId current_stack(Recorder& recorder, StackPriority priority = StackPriority::kEvidence);

// Needs the GIL. A device's backward pass runs on a thread of its own: there the stack goes on with
// the frames of the thread that called `backward`, as it would on the CPU. Any other thread without
// frames gets the stack of the thread that last had some here.
StackId attributed_stack(Recorder& recorder);

// The same, or nothing where that needs the GIL. `backward_pass` gives the id of this thread's
// pass, or -1. Call `GuardedMemory::prepare` first, and do not call this while the interpreter
// exits.
std::optional<StackId> attributed_stack_without_gil(Recorder& recorder, int (*backward_pass)());

// Frames of files in these folders are left out. Only the first call counts.
void hide_folders(const std::vector<std::string>& folders);

}  // namespace rankscope
