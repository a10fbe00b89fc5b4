#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "allocations/cpu_allocator.h"
#include "module.h"

namespace nb = nanobind;

namespace rankscope {
namespace {

void bind(nb::module_& module) {
  nb::class_<Ledger>(module, "Ledger")
      .def_static(
          "create", [](Recorder& owner) { return new Ledger(owner); }, nb::rv_policy::reference)
      .def_prop_ro("live_bytes", &Ledger::live_bytes)
      .def("want_scalars", &Ledger::want_scalars)
      .def("log_level", &Ledger::log_level)
      .def("sample", &Ledger::sample)
      .def("stack_of", [](const Ledger& self, uintptr_t address) {
        return self.stack_of(reinterpret_cast<const void*>(address));
      });
  module.def("start_tracking", &start_tracking);
  module.def("stop_tracking", &stop_tracking);
}

const Submodule kRegistered("allocations", &bind);

}  // namespace
}  // namespace rankscope
