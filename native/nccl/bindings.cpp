#include "module.h"
#include "nccl/counters.h"
#include "nccl/plugin.h"

namespace nb = nanobind;

namespace rankscope {
namespace {

void bind(nb::module_& module) {
  module.def("start_counters",
             [](CollectiveLog& log) { nccl::start_counters(log, nccl::find_status_dump()); });
  module.def("stop_counters", &nccl::stop_counters);
  module.def("follow_collective", &nccl::follow_collective);
  module.def("abandon_group", &nccl::abandon_group);
  module.def("abort_group", &nccl::abort_group);
  module.def("is_counted", &nccl::is_counted);
  module.def("pause_counters", &nccl::pause_counters);
  module.def("start_plugin", [](CollectiveLog& log) { nccl::set_plugin_log(&log); });
  module.def("stop_plugin", [] { nccl::set_plugin_log(nullptr); });
  module.def("retire_plugin", &nccl::retire_plugin);
  module.def("plugin_communicators", &nccl::plugin_communicators);
  module.def("begin_call", &nccl::begin_call);
  module.def("end_call", &nccl::end_call);
}

const Submodule kRegistered("nccl", &bind);

}  // namespace
}  // namespace rankscope
