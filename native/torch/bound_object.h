// The C++ object behind one of torch's Python objects.
#pragma once

#include <Python.h>

namespace rankscope::torch_abi {

// For a pybind11 class with one C++ base, which keeps the address just after Python's header.
inline void* object_bound_to(PyObject* instance) { return *reinterpret_cast<void**>(instance + 1); }

}  // namespace rankscope::torch_abi
