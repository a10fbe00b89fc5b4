#include <nanobind/stl/vector.h>

#include "device/progress.h"
#include "module.h"
#include "python/stacks.h"

namespace nb = nanobind;

namespace rankscope {
namespace {

using namespace torch_abi;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void mark(uint32_t kind, uint64_t label) {
  if (DeviceProgress* progress = DeviceProgress::current()) {
    progress->mark(MarkKind{kind}, label, current_stack(*Recorder::latest()));
  }
}

void begin_calls(CollectiveLog& log, RecordId first, RecordId last) {
  if (auto* progress = DeviceProgress::current()) progress->begin_calls({&log, first, last});
}

void end_calls(CollectiveLog& log, RecordId first, RecordId last) {
  if (auto* progress = DeviceProgress::current()) progress->end_calls({&log, first, last});
}

void bind(nb::module_& module) {
  nb::class_<GuardSlots>(module, "GuardSlots").def(nb::init<int, int, int, int, int>());
  nb::class_<GuardProbe>(module, "GuardProbe")
      .def(nb::init<int8_t>())
      .def("remove", &GuardProbe::remove)
      .def("answer", &GuardProbe::answer)
      .def("slots_called", &GuardProbe::slots_called);
  module.def("start", [](Recorder& recorder, int8_t type, int8_t index, const GuardSlots& slots) {
    DeviceProgress::start(recorder, {type, index}, slots);
  });
  module.def("stop", &DeviceProgress::stop, WithoutGil());
  module.def("pause", &DeviceProgress::pause, WithoutGil());
  module.def("resume", &DeviceProgress::resume);
  module.def("is_marking", [] { return DeviceProgress::current() != nullptr; });
  module.def("mark", &mark, WithoutGil());
  module.def("begin_calls", &begin_calls, WithoutGil());
  module.def("end_calls", &end_calls, WithoutGil());
}

const Submodule kRegistered("device", &bind);

}  // namespace
}  // namespace rankscope
