// The one thread that rankscope always runs in a rank: heartbeat, clock anchors and stack samples.
#pragma once

#include "recorder/recorder.h"

namespace rankscope {

// All need the GIL, and act on the active recorder.
void start_heartbeat();
void stop_heartbeat();
// False if stacks cannot be read here.
bool set_sampling(bool on);

}  // namespace rankscope
