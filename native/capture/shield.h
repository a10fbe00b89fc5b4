// A callable that runs a Python hook where Dynamo cannot see it. Dynamo would otherwise compile the
// hook and all that it calls, which adds graph breaks to the user's model.
#pragma once

#include <nanobind/nanobind.h>

namespace rankscope {

void bind_shield(nanobind::module_& module);

}  // namespace rankscope
