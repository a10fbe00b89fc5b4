// Scans what each operator writes, and tells Python of the few calls that involve NaN or infinity.
#pragma once

#include "values/contents.h"
#include "values/tap.h"

namespace rankscope::values {

// A tensor is told as (key of its storage, TensorImpl, Finiteness).
//   report(operator, outermost operator, inputs, outputs, has a non-finite scalar)
//   measure(inputs on a device), before the operator that `report` then tells of
// With `measure_all`, host tensors are left to `measure` too.
void start_nan_check(nanobind::handle report, nanobind::handle measure, bool measure_all);
void stop_nan_check();

// None and 0 for a tensor that holds no floats of its own.
nanobind::object told_tensor(uintptr_t tensor);
uint64_t storage_key(uintptr_t tensor);

// Python knows where this storage's values came from, so it must hear when the address is reused.
void mark_storage(uint64_t key, bool marked);

struct ForwardCall {
  StackId stack;
  StringId module;
};

// The call that made an autograd node. All zero if it is not known.
ForwardCall forward_call(uint64_t sequence_number);
StackId last_compiled_call();

}  // namespace rankscope::values
