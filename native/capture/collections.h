// Records garbage collections as spans.
#pragma once

#include <nanobind/nanobind.h>

namespace rankscope {

// For `gc.callbacks`. It is native because a collection swallows what a callback raises, and Python
// code in one would run the job's signal handlers there: a Ctrl-C during a collection would be
// lost.
void on_collection(nanobind::handle phase, nanobind::handle info);

}  // namespace rankscope
