#include <nanobind/stl/string.h>

#include <cstdlib>
#include <memory>

#include "module.h"
#include "text/prefix.h"

#if __has_include(<cxxabi.h>)
#include <cxxabi.h>
#endif

namespace nb = nanobind;

namespace rankscope {
namespace {

std::string demangle(const std::string& name) {
#if __has_include(<cxxabi.h>)
  // Without the prefix, a kernel named "f" would become the type "float".
  if (starts_with(name, "_Z")) {
    const std::unique_ptr<char, void (*)(void*)> readable(
        abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr), &std::free);
    if (readable) return readable.get();
  }
#endif
  return name;
}

void bind(nb::module_& module) { module.def("demangle", &demangle); }

const Submodule kRegistered("symbols", &bind);

}  // namespace
}  // namespace rankscope
