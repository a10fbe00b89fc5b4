#include "module.h"

#include <map>
#include <string>

namespace rankscope {
namespace {

auto& submodules() {
  static std::map<std::string, void (*)(nanobind::module_&)> by_name;
  return by_name;
}

}  // namespace

Submodule::Submodule(const char* name, void (*bind)(nanobind::module_&)) {
  submodules()[name] = bind;
}

}  // namespace rankscope

NB_MODULE(_native, module) {
  // Recorders stay alive until the process ends, on purpose: other threads may still be writing.
  nanobind::set_leak_warnings(false);
  for (const auto& [name, bind] : rankscope::submodules()) {
    auto submodule = module.def_submodule(name.c_str());
    bind(submodule);
  }
}
