// Counts steps, and decides when operators and kernels are recorded.
#pragma once

#include "recorder/recorder.h"

namespace rankscope {

enum class Detail { kOff, kSampled, kAlways };

// Called when detail turns on or off, under a lock, from the thread that finished a step or from
// the heartbeat. It must neither take the GIL nor block.
using DetailListener = void (*)(bool detailed);

// Calls the listener with `true` at once if detail is on, and with `false` when it is removed.
void add_detail_listener(DetailListener listener);
void remove_detail_listener(DetailListener listener);
bool detailed();

// These act on the active recorder.
void begin_steps(Detail detail);
void end_steps();
void finish_step(int64_t steps_finished);
// Makes the next steps detailed, whatever the schedule says.
void request_detailed_steps(int64_t count);
// Without steps, detail goes by time. The heartbeat calls this.
void update_timed_detail();

}  // namespace rankscope
