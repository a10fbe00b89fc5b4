// The Python stack of the calling thread, for any source.
#pragma once

#include <string>
#include <vector>

#include "recorder/recorder.h"

namespace rankscope {

// Needs no GIL. 0 on a thread that runs no Python code.
StackId current_stack(Recorder& recorder, StackPriority priority = StackPriority::kEvidence);

// Needs the GIL. On a thread with no frames, such as the one on which CUDA runs the backward pass,
// it gives the stack of the thread that last had some here, which is the one that called it.
StackId attributed_stack(Recorder& recorder);

// Frames of files in these folders are left out. Only the first call counts.
void hide_folders(const std::vector<std::string>& folders);

}  // namespace rankscope
