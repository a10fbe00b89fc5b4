// Records a fatal signal or an exit status, and changes neither.
#pragma once

namespace rankscope {

void watch_endings();
void unwatch_signals();
// A thread in a killable wait, as on a stalled mount, dies of a fatal signal but runs no handler.
// So the heartbeat's thread, which blocks all signals, takes over one that is left pending.
void take_stuck_signals();

// The interpreter is about to exit. A `code` of -1 leaves the status to be filled in.
void note_exit(int code);
// The calling line asked for an exit, which the job may yet catch.
void note_exit_request();

}  // namespace rankscope
