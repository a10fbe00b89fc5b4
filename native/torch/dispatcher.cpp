#include "torch/dispatcher.h"

#include <stdexcept>

#include "torch/abi.h"

namespace rankscope::torch_abi {
namespace {

constexpr int kRegister = 0;  // torch::_RegisterOrVerify

int bit_width(KeySet keys) { return keys ? 64 - __builtin_clzll(keys) : 0; }

template <class Function>
void resolve(Function*& function, const char* mangled_name) {
  function = function_named<Function>(mangled_name);
}

}  // namespace

Dispatcher::Dispatcher(KeyNumbers numbers)
    : dispatcher_(function_named<void*()>("_ZN3c1010Dispatcher13realSingletonEv")()) {
  resolve(kernel_at_,
          "_ZNK3c104impl13OperatorEntry25computeDispatchTableEntryERKNS_10DispatcherENS_"
          "11DispatchKeyE");
  resolve(report_missing_kernel_, "_ZNK3c104impl13OperatorEntry11reportErrorENS_11DispatchKeyE");
  resolve(make_function_,
          "_ZN5torch11CppFunctionC1EN3c1014KernelFunctionESt8optionalINS1_4impl12CppSignatureEESt"
          "10unique_ptrINS1_14FunctionSchemaESt14default_deleteIS8_EE");
  resolve(destroy_function_, "_ZN5torch11CppFunctionD1Ev");
  resolve(add_to_library_, "_ZNR5torch7Library5_implEPKcONS_11CppFunctionENS_17_RegisterOrVerifyE");

  auto* bits_of =
      function_named<KeySet(DispatchKey)>("_ZN3c1024getRuntimeDispatchKeySetENS_11DispatchKeyE");
  backends_ = bits_of(kDenseKey) - 1;
  // As in torch, the Python dispatcher gets to see each step of a call.
  below_backend_select_ = bits_of(numbers.backend_select) - 1 + bits_of(numbers.python_dispatcher);
  if (bit_width(backends_) > kMostBackends) throw std::runtime_error("torch has too many backends");
  // Downwards, since markers among the later keys repeat the bits of a functionality.
  for (DispatchKey key = numbers.first_alias - 1; key >= kDenseKey; --key) {
    const KeySet bits = bits_of(key);
    keys_[bit_width(bits)][bit_width(bits & backends_)] = key;
  }
}

void Dispatcher::register_kernel(void* library, const char* name, BoxedFunction* function) const {
  struct CppFunction {
    alignas(16) char storage[kMostCppFunctionBytes];
    void (*destroy)(void*);
    ~CppFunction() { destroy(storage); }
  } made{{}, destroy_function_};
  KernelFunction kernel{nullptr, function, {}};
  void* no_schema = nullptr;
  make_function_(made.storage, &kernel, NoSignature{}, &no_schema);
  add_to_library_(library, name, made.storage, kRegister);
}

DispatchKey Dispatcher::highest_key(KeySet keys) const {
  const DispatchKey* functionality = keys_[bit_width(keys & ~backends_)];
  const DispatchKey of_backend = functionality[bit_width(keys & backends_)];
  return of_backend ? of_backend : functionality[0];
}

void Dispatcher::redispatch(const OperatorHandle& op, KeySet keys, ArgumentVector* stack) const {
  const DispatchKey key = highest_key(keys);
  if (!call_kernel_at(key, op, keys, stack)) report_missing_kernel_(op.entry, key);
}

bool Dispatcher::call_kernel_at(DispatchKey key, const OperatorHandle& op, KeySet keys,
                                ArgumentVector* stack) const {
  const KernelFunction* kernel = kernel_at_(op.entry, dispatcher_, key);
  BoxedFunction* boxed = kernel->boxed;
  if (boxed) boxed(kernel->functor, op, keys, stack);
  return boxed;
}

}  // namespace rankscope::torch_abi
