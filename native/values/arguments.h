// The arguments of an operator call that are not the contents of its tensors.
#pragma once

#include "values/operand.h"

namespace rankscope::values {

struct Arguments {
  uint64_t hash = 0;           // of the numbers, the strings, and the tensors' shapes and types
  bool has_generator = false;  // it was given one, and does not draw from the default
};

// For a call whose tensors are all plain.
Arguments hash_arguments(BoxedRange boxed);

// torch passes the 2 of `x * 2` as a tensor.
bool is_wrapped_number(uintptr_t tensor);

}  // namespace rankscope::values
