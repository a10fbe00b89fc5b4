// Counts the lines that run in-place operators, and keeps the addresses that they wrote to.
#pragma once

#include "values/tap.h"

namespace rankscope::values {

void start_write_sites();
void stop_write_sites();

// {(stack, operator): calls} since the last time.
nanobind::dict take_write_sites();
// [(storage, start, end)] for a site among those last taken.
nanobind::list written_by(StackId stack, uint32_t op);

// Grows whenever a backward pass makes progress.
uint64_t backward_nodes_run();

}  // namespace rankscope::values
