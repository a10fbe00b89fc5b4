// A kernel in front of each c10d operator, at the dispatcher's BackendSelect key.
//
// A call that the hook does not take goes to the Python kernel, which waits at a key that no tensor
// has. These kernels hold no state, so removing one frees nothing that a call may be using.
#pragma once

#include "collectives/hook.h"

namespace rankscope::collectives {

// These need the GIL. The first two throw std::exception, and `prepare_kernels` comes first.
void prepare_kernels(torch_abi::KeyNumbers numbers, torch_abi::DispatchKey python_key);
// `library` is a torch::Library for BackendSelect. Without `op`, Python records all its calls.
void register_kernel(void* library, const std::string& name, const std::optional<Operator>& op);
// With null, the kernels only pass calls on.
void set_hook(Hook* hook);
bool has_calls_in_progress();

// The route of the call that this thread's Python kernel is handling, if the hook could take it.
const RouteKey* route_in_python();

}  // namespace rankscope::collectives
