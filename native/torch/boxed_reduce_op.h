// Reads the reduce op that the dispatcher hands to a kernel. Asking for it through TorchScript
// takes a sixth of all the time that we add to a collective, and older versions do not answer.
//
// tests/native/torch_abi_check.cpp asserts these mirrors against torch's headers.
#pragma once

#include <cstdint>

namespace rankscope::torch_abi {

struct ReduceOp {
  char reference_counted[16];
  uint8_t op;
};

struct ScriptObject {
  char reference_counted[16];
  char type[64];
  const ReduceOp* const* slots;  // a vector's first element: the capsule with the C++ object
};

inline uint8_t reduce_op_in(uintptr_t script_object) {
  return reinterpret_cast<const ScriptObject*>(script_object)->slots[0]->op;
}

}  // namespace rankscope::torch_abi
