// Each folder's bindings.cpp adds one submodule to rankscope._native, typed in rankscope/_native.
#pragma once

#include <nanobind/nanobind.h>

namespace rankscope {

// Define one at namespace scope: `const Submodule kRegistered("name", &bind);`
struct Submodule {
  Submodule(const char* name, void (*bind)(nanobind::module_&));
};

}  // namespace rankscope
