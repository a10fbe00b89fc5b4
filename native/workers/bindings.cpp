#include <nanobind/stl/vector.h>

#include "module.h"
#include "workers/worker_sampler.h"

namespace nb = nanobind;

namespace rankscope {
namespace {

void bind(nb::module_& module) { module.def("sample_workers", &sample_workers); }

const Submodule kRegistered("workers", &bind);

}  // namespace
}  // namespace rankscope
