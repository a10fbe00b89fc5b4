/* Where this version of CPython keeps its frames. The one place that knows its internals. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define RANKSCOPE_ABSENT ((size_t)-1)

struct FrameLayout {
  int known;                       /* 0 for an untested interpreter, which gets no stacks */
  size_t interpreter_first_thread; /* absent from 3.11 on, where it moves between patch releases */
  size_t thread_next;
  size_t thread_handle;
  size_t thread_native_id; /* absent in 3.10 */
  size_t thread_frame;
  size_t cframe_frame; /* 3.11 and 3.12 reach the frame through one more pointer */
  size_t frame_bytes;
  size_t frame_locals;
  size_t frame_previous;
  size_t frame_code;
  uintptr_t reference_tag_bits;
  size_t frame_instruction;
  size_t frame_owner; /* absent before 3.12 */
  int first_shim_owner;
  size_t code_bytecode; /* absent in 3.10, whose frames hold an index and not a pointer */
  size_t code_first_traceable;
};

extern const struct FrameLayout kFrameLayout;

#ifdef __cplusplus
}
#endif
