#include "graphs/captured_calls.h"
#include "module.h"

namespace nb = nanobind;

namespace rankscope {
namespace {

void bind(nb::module_& module) {
  nb::class_<CapturedCalls>(module, "CapturedCalls")
      .def(nb::init<CollectiveLog&>())
      .def("__len__", &CapturedCalls::size)
      .def("add", &CapturedCalls::add)
      .def("extend", &CapturedCalls::extend)
      .def("issue", &CapturedCalls::issue);
  module.def("count_replay",
             [](Recorder& recorder) { add_relaxed(recorder.header().activity, 1); });
}

const Submodule kRegistered("graphs", &bind);

}  // namespace
}  // namespace rankscope
