// Our mirror of the few parts of libtorch that we call, so that one binary serves many versions.
//
// A symbol that resolves proves nothing: torch has changed a type under the same mangled name.
// tests/native/torch_abi_check.cpp asserts this file against the installed torch's headers, and
// core/capture/torch_support.py decides whether it may be used.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

namespace rankscope::torch_abi {

enum class Scope : uint8_t { kOperator = 0, kBackward = 1, kUser = 7 };
inline constexpr int kScopeCount = 10;

// Its fields move between versions, so it stays opaque.
struct RecordFunction;

struct ObserverContext {
  virtual ~ObserverContext() = default;
};

struct RecordFunctionCallback {
  std::unique_ptr<ObserverContext> (*start)(const RecordFunction&);
  void (*end)(const RecordFunction&, ObserverContext*);
  double sampling_probability = 1.0;
  bool scopes[kScopeCount] = {};
  bool needs_inputs = false;
  bool needs_outputs = false;
  bool needs_ids = false;
};

using CallbackHandle = uint64_t;

struct DebugInfoBase {
  virtual ~DebugInfoBase() = default;
};

// An enum of one byte in older versions and a pointer in newer ones. Both travel in one register.
using DebugInfoKind = uintptr_t;

struct Library {
  CallbackHandle (*add_global_callback)(RecordFunctionCallback);
  void (*remove_callback)(CallbackHandle);
  const char* (*name_of)(const RecordFunction*);
  DebugInfoBase* (*get_debug_info)(DebugInfoKind);
  void (*push_debug_info)(DebugInfoKind, std::shared_ptr<DebugInfoBase>);
  std::shared_ptr<DebugInfoBase> (*pop_debug_info)(DebugInfoKind);
  DebugInfoKind our_debug_info;
};

// Resolves the symbols in the torch that is already loaded. Throws std::runtime_error.
const Library& library();

// Any other symbol of libtorch_cpu or libc10. Throws std::runtime_error.
void* symbol(const char* mangled_name);
// The same, but null if this torch lacks it.
void* find_symbol(const char* mangled_name);

// `symbol`, as a function of the signature that the caller vouches for.
template <class Function>
Function* function_named(const char* mangled_name) {
  return reinterpret_cast<Function*>(symbol(mangled_name));
}

}  // namespace rankscope::torch_abi
