// Registers boxed kernels with torch's dispatcher, and passes their calls on.
//
// tests/native/torch_abi_check.cpp asserts these mirrors against torch's headers.
#pragma once

#include "torch/boxed_tensors.h"

namespace rankscope::torch_abi {

using DispatchKey = uint16_t;
// A bit for each backend, and above those a bit for each functionality, in the order of priority.
using KeySet = uint64_t;
inline constexpr DispatchKey kDenseKey = 1;  // the lowest functionality

// c10::OperatorHandle
struct OperatorHandle {
  const void* entry;
};

using BoxedFunction = void(void* functor, const OperatorHandle&, KeySet, ArgumentVector* stack);

// c10::KernelFunction. All that follows its boxed part may be zero.
struct KernelFunction {
  void* functor;
  BoxedFunction* boxed;
  void* rest[6];
};

// std::optional<c10::impl::CppSignature>, which travels in two registers.
struct NoSignature {
  void* words[2];
};

inline constexpr size_t kMostCppFunctionBytes = 256;

// Numbers that change between releases, so Python looks them up.
struct KeyNumbers {
  DispatchKey backend_select;
  DispatchKey python_dispatcher;
  DispatchKey first_alias;
};

class Dispatcher {
 public:
  // Throws std::runtime_error if torch lacks a symbol.
  explicit Dispatcher(KeyNumbers numbers);

  // `library` is a torch::Library for one key. Throws what torch throws.
  void register_kernel(void* library, const char* name, BoxedFunction* function) const;

  KeySet below_backend_select(KeySet keys) const { return keys & below_backend_select_; }
  // Then the call's tensors are neither sparse nor nested nor anything else with other fields.
  bool is_only_dense(KeySet keys) const { return (keys & ~backends_) == backends_ + 1; }

  // These throw what the kernel throws. Like torch's own dispatch they take no lock, so no thread
  // may register a kernel for the operator meanwhile.
  void redispatch(const OperatorHandle& op, KeySet keys, ArgumentVector* stack) const;
  // False if the operator has no kernel at that key.
  bool call_kernel_at(DispatchKey key, const OperatorHandle& op, KeySet keys,
                      ArgumentVector* stack) const;

 private:
  DispatchKey highest_key(KeySet keys) const;

  static constexpr int kMostBackends = 32;

  void* dispatcher_;
  const KernelFunction* (*kernel_at_)(const void* entry, void* dispatcher, DispatchKey);
  void (*report_missing_kernel_)(const void* entry, DispatchKey);
  void (*make_function_)(void* storage, KernelFunction*, NoSignature, void** schema);
  void (*destroy_function_)(void*);
  void (*add_to_library_)(void* library, const char* name, void* function, int mode);
  KeySet backends_;
  KeySet below_backend_select_;
  DispatchKey keys_[65][kMostBackends + 1] = {};  // by the highest bit, and the highest backend
};

}  // namespace rankscope::torch_abi
