// Looks for optimizers on the caller's stack. Python would make an object of each frame for that.
#pragma once

#include <nanobind/nanobind.h>

#include "python/own_frames.h"

namespace rankscope {

// The frames of torch's wrapper around `Optimizer.step`, compiled or not. Needs the GIL.
inline int count_optimizer_steps() {
  namespace nb = nanobind;
  static PyObject* last_match = nullptr;  // we own a reference, so its address is not reused
  int count = 0;
  const auto visit = [&](PyObject* code, const char* = nullptr) {
    if (code != last_match) {
      if (!PyCode_Check(code)) return false;
      PyObject* name = reinterpret_cast<PyCodeObject*>(code)->co_name;
      if (PyUnicode_CompareWithASCIIString(name, "wrapper") != 0) return false;
      const nb::object variables = nb::getattr(code, "co_varnames");
      if (PySequence_Contains(variables.ptr(), nb::str("profile_name").ptr()) != 1) return false;
      Py_XSETREF(last_match, Py_NewRef(code));
    }
    ++count;
    return false;
  };
  if (kFrameLayout.known) {
    search_frames(own_position().frame, visit);
    return count;
  }
  nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  for (; frame && !frame.is_none(); frame = frame.attr("f_back")) visit(frame.attr("f_code").ptr());
  return count;
}

}  // namespace rankscope
