// Tells a Python observer of exits, execs and errors that are shown, and replaces no Python object.
//
// A wrapper would not pickle, bind or compare as the builtin does, and would miss those who took
// the function by name before it came. So these hooks sit below Python, and stay for good.
#include <unistd.h>

#include <cstring>

#include "module.h"
#include "recorder/recorder.h"

namespace nb = nanobind;

namespace rankscope {
namespace {

PyObject* observer = nullptr;
thread_local bool is_muted = false;

// False if the observer raised, which only the job's own signal handler makes it do.
bool tell(const char* event, PyObject* subject) {
  if (!observer || is_muted) return true;
  // The hooks are the whole process's, but a subinterpreter must not call the main one's objects.
  if (PyInterpreterState_Get() != PyInterpreterState_Main()) return true;
  is_muted = true;
  PyObject* held = Py_NewRef(observer);
  PyObject* result = PyObject_CallFunction(held, "sO", event, subject);
  Py_DECREF(held);
  is_muted = false;
  Py_XDECREF(result);
  return result;
}

// On any other thread, SystemExit ends only that thread.
bool is_main_thread() { return this_thread() == static_cast<uint32_t>(getpid()); }

using FastCall = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t);
using KeywordCall = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t, PyObject*);
FastCall real_sys_exit;
KeywordCall real_os_exit;
initproc real_system_exit_init;

PyObject* sys_exit(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  PyObject* status = count ? args[0] : Py_None;
  if (count <= 1 && is_main_thread() && !tell("exit", status)) return nullptr;
  const bool was_muted = is_muted;
  is_muted = true;
  PyObject* result = real_sys_exit(self, args, count);
  // Before 3.12 the exception is only made when it meets a handler, which would look like a second
  // request from there. A tuple would be unpacked by making it.
  if (!result && !PyTuple_Check(status)) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    PyErr_Restore(type, error, traceback);
  }
  is_muted = was_muted;
  return result;
}

PyObject* os_exit(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* names) {
  const Py_ssize_t given = count + (names ? PyTuple_GET_SIZE(names) : 0);
  if (given == 1 && PyLong_Check(args[0]) && !tell("exit_at_once", args[0])) PyErr_Clear();
  return real_os_exit(self, args, count, names);
}

int system_exit_init(PyObject* self, PyObject* args, PyObject* keywords) {
  if (real_system_exit_init(self, args, keywords) != 0) return -1;
  PyObject* status = reinterpret_cast<PySystemExitObject*>(self)->code;
  return !is_main_thread() || tell("exit", status ? status : Py_None) ? 0 : -1;
}

// Whatever prints an error begins by reading the frame of its outermost traceback.
bool tell_if_handled(PyObject* traceback) {
  PyObject *type, *error, *handled;
  PyErr_GetExcInfo(&type, &error, &handled);
  const bool went_well = handled != traceback || tell("error_shown", error);
  Py_XDECREF(type);
  Py_XDECREF(error);
  Py_XDECREF(handled);
  return went_well;
}

int on_audit(const char* event, PyObject* args, void*) {
  if (!observer || (event[0] != 'o' && event[0] != 's')) return 0;
  const Py_ssize_t count = PyTuple_GET_SIZE(args);
  bool went_well = true;
  if (count == 2 && PyTraceBack_Check(PyTuple_GET_ITEM(args, 0))) {
    went_well = tell_if_handled(PyTuple_GET_ITEM(args, 0));
  } else if (count == 4 && std::strcmp(event, "sys.excepthook") == 0) {
    went_well = tell("uncaught", PyTuple_GET_ITEM(args, 2));
  } else if (count == 3 && std::strcmp(event, "os.exec") == 0) {
    went_well = tell("exec", Py_None);
  }
  return went_well ? 0 : -1;
}

// Points a builtin at a copy of its definition. One that the job has replaced is left alone.
template <class Function>
void redirect(const char* module, const char* name, int flags, Function ours, Function& real) {
  const nb::object builtin = nb::getattr(nb::module_::import_(module), name, nb::none());
  if (real || !PyCFunction_CheckExact(builtin.ptr())) return;
  PyMethodDef*& definition = reinterpret_cast<PyCFunctionObject*>(builtin.ptr())->m_ml;
  if (definition->ml_flags != flags || std::strcmp(definition->ml_name, name) != 0) return;
  using Untyped = void (*)();
  real = reinterpret_cast<Function>(reinterpret_cast<Untyped>(definition->ml_meth));
  const auto method = reinterpret_cast<PyCFunction>(reinterpret_cast<Untyped>(ours));
  definition = new PyMethodDef{definition->ml_name, method, flags, definition->ml_doc};
}

void observe(nb::handle new_observer) {
  Py_XSETREF(observer, new_observer.is_none() ? nullptr : Py_NewRef(new_observer.ptr()));
  if (!observer) return;
  redirect("sys", "exit", METH_FASTCALL, &sys_exit, real_sys_exit);
  redirect("posix", "_exit", METH_FASTCALL | METH_KEYWORDS, &os_exit, real_os_exit);
  if (real_system_exit_init) return;
  auto* type = reinterpret_cast<PyTypeObject*>(PyExc_SystemExit);
  real_system_exit_init = type->tp_init;
  type->tp_init = &system_exit_init;
  if (PySys_AddAuditHook(&on_audit, nullptr) != 0) throw nb::python_error();
}

void bind(nb::module_& module) { module.def("observe", &observe, nb::arg().none()); }

const Submodule kRegistered("exits", &bind);

}  // namespace
}  // namespace rankscope
