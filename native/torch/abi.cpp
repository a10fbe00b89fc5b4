#include "torch/abi.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string_view>

namespace rankscope::torch_abi {

void* find_symbol(const char* mangled_name) {
  // A lookup through this handle also searches libc10, on which the library depends.
  static void* const handle = [] {
    void* loaded = dlopen("libtorch_cpu.so", RTLD_NOW | RTLD_NOLOAD);
    if (!loaded) throw std::runtime_error("libtorch_cpu.so is not loaded");
    return loaded;
  }();
  return dlsym(handle, mangled_name);
}

namespace {

template <class Function>
void resolve(Function& function, const char* mangled_name) {
  function = reinterpret_cast<Function>(symbol(mangled_name));
}

DebugInfoKind unused_debug_info_kind() {
  static constexpr std::string_view kName = "rankscope";
  constexpr DebugInfoKind kBeyondTheEnum = 0x72;
  const bool is_pointer = find_symbol("_ZN3c1013DebugInfoKind14PROFILER_STATEE");
  return is_pointer ? reinterpret_cast<DebugInfoKind>(&kName) : kBeyondTheEnum;
}

}  // namespace

void* symbol(const char* mangled_name) {
  void* found = find_symbol(mangled_name);
  if (!found) throw std::runtime_error(std::string("this torch lacks ") + mangled_name);
  return found;
}

const Library& library() {
  static const Library resolved = [] {
    Library torch{};
    resolve(torch.add_global_callback, "_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE");
    resolve(torch.remove_callback, "_ZN2at14removeCallbackEm");
    resolve(torch.name_of, "_ZNK2at14RecordFunction4nameEv");
    resolve(torch.get_debug_info, "_ZN3c1020ThreadLocalDebugInfo3getENS_13DebugInfoKindE");
    resolve(torch.pop_debug_info, "_ZN3c1020ThreadLocalDebugInfo4_popENS_13DebugInfoKindE");
    resolve(torch.push_debug_info,
            "_ZN3c1020ThreadLocalDebugInfo5_pushENS_13DebugInfoKindESt10shared_ptrINS_"
            "13DebugInfoBaseEE");
    torch.our_debug_info = unused_debug_info_kind();
    return torch;
  }();
  return resolved;
}

}  // namespace rankscope::torch_abi
