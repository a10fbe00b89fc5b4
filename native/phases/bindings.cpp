#include "module.h"
#include "phases/evaluation_log.h"

namespace nb = nanobind;

namespace rankscope {
namespace {

void bind(nb::module_& module) {
  module.def("start", [](nb::handle module_call) { start_evaluations(module_call.ptr()); });
  module.def("stop", &stop_evaluations);
  module.def("grad_mode_switched", &grad_mode_switched);
  module.def("is_evaluating", &is_evaluating);
}

const Submodule kRegistered("phases", &bind);

}  // namespace
}  // namespace rankscope
