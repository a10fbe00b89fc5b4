// Which nn.Module an operator runs in. It is read from the thread's frames: a forward hook would
// slow every call, change the path that torch takes, and make torch.compile recompile.
#pragma once

#include "python/own_frames.h"

namespace rankscope {

// These need the GIL. `call` is the code of Module.__call__, and `name_of(module)` returns a
// string id. The code is never released, since other threads may be comparing with it.
void set_module_namer(PyObject* call, PyObject* name_of);
void forget_module(uintptr_t address);

// 0 outside of any module. For a module that it has not met, it takes the GIL if `may_ask`.
StringId innermost_module(const char* frame, bool may_ask);

}  // namespace rankscope
