#include "module.h"
#include "operators/module_names.h"
#include "operators/operator_log.h"

namespace nb = nanobind;

namespace rankscope {
namespace {

// Not through `f_locals`, whose copy of a frame's variables would keep its tensors alive.
nb::list frame_owners() {
  nb::list owners;
  search_frames(own_position().frame, [&](PyObject* code, const char* frame) {
    if (!PyCode_Check(code) || !reinterpret_cast<PyCodeObject*>(code)->co_argcount) return false;
    PyObject* first = first_argument(frame);
    if (first && PyCell_Check(first)) first = PyCell_GET(first);
    if (first) owners.append(nb::handle(first));
    return false;
  });
  return owners;
}

void bind(nb::module_& module) {
  module.def("start", &start_operators);
  module.def("stack_of_node", &stack_of_node);
  module.def("record_shapes", &record_shapes);
  module.def("stop", &stop_operators);
  module.def("mute_this_thread", &mute_operators_on_this_thread);
  module.def("set_module_namer", [](nb::handle call, nb::handle name_of) {
    set_module_namer(call.ptr(), name_of.ptr());
  });
  module.def("forget_module", &forget_module);
  module.def("frame_owners", &frame_owners);
}

const Submodule kRegistered("operators", &bind);

}  // namespace
}  // namespace rankscope
