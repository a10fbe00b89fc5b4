#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "collectives/kernels.h"
#include "module.h"
#include "torch/bound_object.h"

namespace nb = nanobind;

namespace rankscope::collectives {
namespace {

using torch_abi::DispatchKey;

Operator operator_from(nb::handle described) {
  const auto number = [&](const char* name) { return nb::cast<uint8_t>(described.attr(name)); };
  const auto position = [&](const char* name) {
    return nb::cast<Operator::Position>(described.attr(name));
  };
  return {number("code"),           nb::cast<bool>(described.attr("blocks")),
          number("argument_count"), number("process_group"),
          position("reads"),        position("writes"),
          position("reduce_op"),    position("peer"),
          position("tag"),          position("input_splits"),
          position("output_splits")};
}

void register_described(nb::handle library, const std::string& name, nb::handle described) {
  const auto op = described.is_none() ? std::nullopt : std::optional(operator_from(described));
  register_kernel(torch_abi::object_bound_to(library.ptr()), name, op);
}

uintptr_t learn(Hook& hook, uint32_t group, int32_t peer, bool on_device) {
  const RouteKey* key = route_in_python();
  if (!key) return 0;
  hook.learn(*key, {group, peer, on_device});
  return key->process_group;
}

void bind(nb::module_& module) {
  nb::class_<Hook>(module, "Hook")
      .def_static(
          "create",
          [](CollectiveLog& log, nb::dict open_batches, std::vector<std::string> reduce_ops) {
            return new Hook(log, open_batches.ptr(), std::move(reduce_ops));
          },
          nb::rv_policy::reference)
      .def("learn", &learn)
      .def("forget_group", &Hook::forget_group)
      .def("forget_all", &Hook::forget_all)
      .def("count_again_after", &Hook::count_again_after)
      .def("is_count_due", &Hook::is_count_due)
      .def("set_has_listeners", [](Hook& self, bool has) { self.has_listeners = has; })
      .def("set_is_capturing", [](Hook& self, bool is) { self.is_capturing = is; })
      .def("set_noted_exception", [](Hook& self, uintptr_t id) { self.noted_exception = id; });
  module.def("prepare_kernels", [](DispatchKey backend_select, DispatchKey python_dispatcher,
                                   DispatchKey first_alias, DispatchKey python_key) {
    prepare_kernels({backend_select, python_dispatcher, first_alias}, python_key);
  });
  module.def("register_kernel", &register_described, nb::arg(), nb::arg(), nb::arg().none());
  module.def("set_hook", &set_hook, nb::arg().none());
  module.def("has_calls_in_progress", &has_calls_in_progress);
}

const Submodule kRegistered("collectives", &bind);

}  // namespace
}  // namespace rankscope::collectives
