// Reads the group and the reduce op that the dispatcher hands to a kernel. Asking for the reduce op
// through TorchScript is slow, and older versions do not answer.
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
  const void* const* slots;  // a vector's first element: the capsule with the C++ object
};

inline const void* object_in(uintptr_t script_object) {
  return reinterpret_cast<const ScriptObject*>(script_object)->slots[0];
}

inline uint8_t reduce_op_in(uintptr_t script_object) {
  return static_cast<const ReduceOp*>(object_in(script_object))->op;
}

}  // namespace rankscope::torch_abi
