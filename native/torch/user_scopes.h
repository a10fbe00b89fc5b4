// Observes torch's user scopes. Most become spans. Those that a backend opens for its work tell us
// when a collective really starts and ends.
#pragma once

#include "recorder/collective_log.h"

namespace rankscope {

// The caller serialises these. They throw std::runtime_error if torch lacks a symbol.
void start_user_scopes();
void stop_user_scopes();

// Between these two, the scopes of work that this thread hands to a backend belong to `id`.
// Call the second only if the first returned true.
bool begin_hand_over(CollectiveLog& log, RecordId id, bool on_device);
void end_hand_over();

}  // namespace rankscope
