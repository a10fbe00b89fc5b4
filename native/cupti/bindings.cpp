#include "cupti/tracer.h"
#include "module.h"
#include "recorder/step_log.h"

namespace nb = nanobind;

namespace rankscope {
namespace {

// They keep the GIL, which serialises them. CUPTI's thread never needs it.
void bind(nb::module_& module) {
  module.def("attach", [](int64_t stall_ns, int64_t window_ns, int64_t drain_ns,
                          int64_t patience_ns, bool subscriber_is_idle) {
    return cupti::attach({stall_ns, window_ns, drain_ns, patience_ns}, subscriber_is_idle);
  });
  module.def("rest", &cupti::rest);
  module.def("detach", &cupti::detach);
  module.def("abandon", &cupti::abandon);
  module.def("request_detailed_steps", &request_detailed_steps);
}

const Submodule kRegistered("cupti", &bind);

}  // namespace
}  // namespace rankscope
