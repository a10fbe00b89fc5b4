#include "module.h"
#include "nccl/counters.h"
#include "nccl/plugin.h"
#include "torch/abi.h"
#include "torch/bound_object.h"

namespace nb = nanobind;

namespace rankscope {
namespace {

constexpr int kMostBackendMethods = 128, kWordsBeforeMethods = 2;

// The place of Backend::getSequenceNumberForGroup among the virtual methods, or -1. gloo shows it.
int find_number_method() {
  const auto* table =
      static_cast<void* const*>(torch_abi::find_symbol("_ZTVN4c10d16ProcessGroupGlooE"));
  void* method = torch_abi::find_symbol("_ZN4c10d16ProcessGroupGloo25getSequenceNumberForGroupEv");
  for (int slot = 0; table && method && slot < kMostBackendMethods; ++slot) {
    if (table[kWordsBeforeMethods + slot] == method) return slot;
  }
  return -1;
}

// `instance` is a c10d::Backend of torch's own, whose last call had the number `expected`.
bool read_numbers_from(RecordId group, uint64_t backend, nb::handle instance, uint64_t expected) {
  static const int slot = find_number_method();
  if (slot < 0) return false;
  void* object = torch_abi::object_bound_to(instance.ptr());
  auto* last_number = (*static_cast<uint64_t (***)(void*)>(object))[slot];
  if (last_number(object) != expected) return false;
  nccl::set_number_source(group, {backend, object, last_number});
  return true;
}

void bind(nb::module_& module) {
  module.def("start_counters",
             [](CollectiveLog& log) { nccl::start_counters(log, nccl::find_status_dump()); });
  module.def("stop_counters", &nccl::stop_counters);
  module.def("follow_collective", &nccl::follow_collective);
  module.def("read_numbers_from", &read_numbers_from);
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
