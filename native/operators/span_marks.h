// Encloses the user's spans in marks on the device's stream, in detailed steps. That gives a span
// its device time where no kernel is traced.
#pragma once

#include "recorder/recorder.h"

namespace rankscope {

// Both do nothing without a device. They let go of the GIL while they place a mark, which blocks
// if the launch queue is full.
void mark_span_begin(Recorder& recorder, RecordId span);
void mark_span_end(RecordId span);

}  // namespace rankscope
