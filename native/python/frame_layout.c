/* In C because CPython's internal headers are not valid C++. */
#include "python/frame_layout.h"

#include <patchlevel.h>
#include <pyconfig.h>

/* Only versions that pass tests/matrix/run get a layout. */
#if PY_VERSION_HEX >= 0x030f0000 || defined(Py_GIL_DISABLED)
const struct FrameLayout kFrameLayout = {.known = 0};
#else

#define Py_BUILD_CORE_MODULE
#include <Python.h>
#include <frameobject.h>
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe_structs.h>
#elif PY_MINOR_VERSION >= 11
#include <internal/pycore_frame.h>
#else
#include <internal/pycore_interp.h>
#endif

const struct FrameLayout kFrameLayout = {
    .known = 1,
    .thread_next = offsetof(PyThreadState, next),
    .thread_handle = offsetof(PyThreadState, thread_id),
#if PY_MINOR_VERSION == 10
    .interpreter_first_thread = offsetof(PyInterpreterState, tstate_head),
    .thread_native_id = RANKSCOPE_ABSENT,
    .thread_frame = offsetof(PyThreadState, frame),
    .cframe_frame = RANKSCOPE_ABSENT,
    .frame_bytes = offsetof(PyFrameObject, f_lineno),
    .frame_locals = offsetof(PyFrameObject, f_localsplus),
    .frame_previous = offsetof(PyFrameObject, f_back),
    .frame_code = offsetof(PyFrameObject, f_code),
    .frame_instruction = offsetof(PyFrameObject, f_lasti),
    .code_bytecode = RANKSCOPE_ABSENT,
#else
    .interpreter_first_thread = RANKSCOPE_ABSENT,
    .thread_native_id = offsetof(PyThreadState, native_thread_id),
    .frame_bytes = offsetof(_PyInterpreterFrame, localsplus),
    .frame_locals = offsetof(_PyInterpreterFrame, localsplus),
    .frame_previous = offsetof(_PyInterpreterFrame, previous),
    .code_bytecode = offsetof(PyCodeObject, co_code_adaptive),
    .code_first_traceable = offsetof(PyCodeObject, _co_firsttraceable),
#endif

#if PY_MINOR_VERSION == 11 || PY_MINOR_VERSION == 12
    .thread_frame = offsetof(PyThreadState, cframe),
    .cframe_frame = offsetof(_PyCFrame, current_frame),
    .frame_code = offsetof(_PyInterpreterFrame, f_code),
    .frame_instruction = offsetof(_PyInterpreterFrame, prev_instr),
#elif PY_MINOR_VERSION >= 13
    .thread_frame = offsetof(PyThreadState, current_frame),
    .cframe_frame = RANKSCOPE_ABSENT,
    .frame_code = offsetof(_PyInterpreterFrame, f_executable),
    .reference_tag_bits = 3,
    .frame_instruction = offsetof(_PyInterpreterFrame, instr_ptr),
#endif

#if PY_MINOR_VERSION >= 14
    .frame_owner = offsetof(_PyInterpreterFrame, owner),
    .first_shim_owner = FRAME_OWNED_BY_INTERPRETER,
#elif PY_MINOR_VERSION >= 12
    .frame_owner = offsetof(_PyInterpreterFrame, owner),
    .first_shim_owner = FRAME_OWNED_BY_CSTACK,
#else
    .frame_owner = RANKSCOPE_ABSENT,
#endif
};
#endif
