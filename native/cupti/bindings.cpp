#include "cupti/tracer.h"
#include "module.h"

namespace nb = nanobind;

namespace rankscope {
namespace {

// They keep the GIL, which serialises them. CUPTI's thread never needs it.
void bind(nb::module_& module) {
  module.def("attach", &cupti::attach);
  module.def("detach", &cupti::detach);
}

const Submodule kRegistered("cupti", &bind);

}  // namespace
}  // namespace rankscope
