#include "capture/shield.h"

namespace nb = nanobind;

namespace rankscope {
namespace {

// torch's set_eval_frame, once torch is imported. Never released: hooks may run during shutdown.
PyObject* set_eval_frame = nullptr;

struct Shield {
  nb::object hook;
};

// The hook only forwards the user's call, so the user's traceback should not name it.
void drop_outermost_frame(PyObject*& traceback) {
  if (!traceback) return;
  auto* next =
      reinterpret_cast<PyObject*>(reinterpret_cast<PyTracebackObject*>(traceback)->tb_next);
  Py_XINCREF(next);
  Py_DECREF(traceback);
  traceback = next;
}

// A plain slot, with no C++ object on the stack: at exit Python may end a daemon thread in here.
PyObject* call(PyObject* self, PyObject* args, PyObject* kwargs) {
  PyObject* earlier = set_eval_frame ? PyObject_CallOneArg(set_eval_frame, Py_None) : nullptr;
  if (!earlier) PyErr_Clear();
  PyObject* result = PyObject_Call(nb::inst_ptr<Shield>(self)->hook.ptr(), args, kwargs);
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  if (earlier && earlier != Py_None) Py_XDECREF(PyObject_CallOneArg(set_eval_frame, earlier));
  Py_XDECREF(earlier);
  drop_outermost_frame(traceback);
  PyErr_Restore(type, error, traceback);
  return result;
}

PyObject* bind_as_method(PyObject* self, PyObject* instance, PyObject*) {
  return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

}  // namespace

void bind_shield(nb::module_& module) {
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(&call)},
                                {Py_tp_descr_get, reinterpret_cast<void*>(&bind_as_method)},
                                {0, nullptr}};
  nb::class_<Shield>(module, "Shield", nb::type_slots(slots), nb::dynamic_attr())
      .def(nb::init<nb::object>());
  module.def("shield_from", [](nb::object function) { set_eval_frame = function.release().ptr(); });
}

}  // namespace rankscope
