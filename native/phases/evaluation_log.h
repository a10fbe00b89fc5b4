// Records evaluations: stretches in which the training thread turns gradients off, runs a module,
// and makes no update.
//
// Gradients are also off for clipping, averaging and the optimizer. To tell these apart, a probe
// looks at the stretch's operators until one of them runs inside a module. Lines at which it found
// none are not probed again, unless a stretch that began there goes on for long.
#pragma once

#include <Python.h>

namespace rankscope {

// These need the GIL. `module_call` is the code of Module.__call__, and is never released.
void start_evaluations(PyObject* module_call);
void stop_evaluations();
void grad_mode_switched(bool was_enabled, bool is_enabled);
// The calling thread has finished a step, so it is the training thread and is not evaluating.
void update_made();
bool is_evaluating();

// The heartbeat calls this.
void probe_long_stretch();

}  // namespace rankscope
