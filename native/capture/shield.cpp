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

// A job may run close to the recursion limit, where a hook's own frames must not be what hits it.
// Only the outermost hook gets more room, so a runaway recursion through hooks still ends.
constexpr int kExtraFrames = 64;
thread_local bool has_extra_frames = false;

int add_to_frames_left(int frames) {
  PyThreadState* thread = PyThreadState_Get();
#if PY_MINOR_VERSION == 10
  return Py_GetRecursionLimit() - (thread->recursion_depth -= frames);
#elif PY_MINOR_VERSION == 11
  return thread->recursion_remaining += frames;
#else
  return thread->py_recursion_remaining += frames;
#endif
}

// A plain slot, with no C++ object on the stack: at exit Python may end a daemon thread in here.
PyObject* call(PyObject* self, PyObject* args, PyObject* kwargs) {
  const bool is_cramped = add_to_frames_left(0) < kExtraFrames && !has_extra_frames;
  if (is_cramped) {
    has_extra_frames = true;
    add_to_frames_left(kExtraFrames);
  }
  PyObject* earlier = set_eval_frame ? PyObject_CallOneArg(set_eval_frame, Py_None) : nullptr;
  if (!earlier) PyErr_Clear();
  PyObject* result = PyObject_Call(nb::inst_ptr<Shield>(self)->hook.ptr(), args, kwargs);
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  if (earlier && earlier != Py_None) Py_XDECREF(PyObject_CallOneArg(set_eval_frame, earlier));
  Py_XDECREF(earlier);
  if (is_cramped) {
    has_extra_frames = false;
    add_to_frames_left(-kExtraFrames);
  }
  drop_outermost_frame(traceback);
  PyErr_Restore(type, error, traceback);
  return result;
}

// A source often holds its own hooks. Unless the collector sees that cycle, each entry leaks it.
int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(*_PyObject_GetDictPtr(self));
  if (nb::inst_ready(self)) Py_VISIT(nb::inst_ptr<Shield>(self)->hook.ptr());
  return 0;
}

PyObject* bind_as_method(PyObject* self, PyObject* instance, PyObject*) {
  return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

}  // namespace

void bind_shield(nb::module_& module) {
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(&call)},
                                {Py_tp_descr_get, reinterpret_cast<void*>(&bind_as_method)},
                                {Py_tp_traverse, reinterpret_cast<void*>(&traverse)},
                                {0, nullptr}};
  nb::class_<Shield>(module, "Shield", nb::type_slots(slots), nb::dynamic_attr())
      .def(nb::init<nb::object>());
  module.def("shield_from", [](nb::object function) { set_eval_frame = function.release().ptr(); });
}

}  // namespace rankscope
