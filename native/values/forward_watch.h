// Tells of the outermost module call that is running, with its arguments, from its first operator.
//
// A forward hook would change the path that torch takes, and make torch.compile recompile.
#pragma once

#include "values/tap.h"

namespace rankscope::values {

// `module_call` is the code of Module.__call__. `report(module, args, kwargs, has_gradients,
// drops_out)` is called once for each module and gradient mode, and once more if dropout then runs
// without gradients.
void start_forward_watch(nanobind::handle module_call, nanobind::handle report);

// Turned on, it forgets what it has reported. Turned off, it costs nothing.
void watch_forward(bool on);

}  // namespace rankscope::values
