// Tells Python of the operators that touch a watched storage, or any memory of a device.
#pragma once

#include "values/tap.h"

namespace rankscope::values {

// report(operator, outermost operator, [(extent, is written)])
void start_access_check(nanobind::handle report, bool on_devices);
void stop_access_check();
void watch_storage(uintptr_t storage, bool is_watched);

// The fields of `Extent` in rankscope_sanitizer/tap/extent.py.
nanobind::tuple told_extent(const Operand& operand);

}  // namespace rankscope::values
