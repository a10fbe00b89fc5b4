// What a hook needs from its own thread's Python frames. None of it takes the GIL.
#pragma once

#include "python/frame_walk.h"

namespace rankscope {

// Two operators that start at the same position, one inside the other, have the same stack.
struct FramePosition {
  const char* frame = nullptr;
  uintptr_t instruction = 0;

  bool operator==(const FramePosition& other) const {
    return frame == other.frame && instruction == other.instruction;
  }
};

inline FramePosition own_position() {
  const FrameLayout& layout = kFrameLayout;
  if (!layout.known || interpreter_is_exiting()) return {};
  const auto* at = reinterpret_cast<const char*>(PyGILState_GetThisThreadState());
  if (at) at = field_at<const char*>(at, layout.thread_frame);
  if (at && layout.cframe_frame != RANKSCOPE_ABSENT) {
    at = field_at<const char*>(at, layout.cframe_frame);
  }
  if (!at) return {};
  return {at, field_at<uint32_t>(at, layout.frame_instruction)};
}

// Cheaper than `current_stack`, as it reads no code object.
inline uint64_t hash_of_own_positions() {
  const FrameLayout& layout = kFrameLayout;
  uint64_t hash = 0;
  const char* frame = own_position().frame;
  for (size_t depth = 0; frame && depth < kDeepestStack; ++depth) {
    hash = (hash << 7 | hash >> 57) * 5 + field_at<uintptr_t>(frame, layout.frame_code) +
           (uint64_t{field_at<uint32_t>(frame, layout.frame_instruction)} << 24);
    frame = field_at<const char*>(frame, layout.frame_previous);
  }
  return mix(5, hash);
}

// What `sys.exc_info()[1]` would give, or null. Only to compare: we hold no reference.
inline PyObject* exception_being_handled() {
  const PyThreadState* thread = PyGILState_GetThisThreadState();
  for (auto* item = thread ? thread->exc_info : nullptr; item; item = item->previous_item) {
    if (item->exc_value && item->exc_value != Py_None) return item->exc_value;
  }
  return nullptr;
}

// Calls `visit(code, frame)` from the innermost frame outwards, until it returns true.
template <class Visit>
void search_frames(const char* frame, Visit&& visit) {
  const FrameLayout& layout = kFrameLayout;
  for (; frame; frame = field_at<const char*>(frame, layout.frame_previous)) {
    const bool is_shim = layout.frame_owner != RANKSCOPE_ABSENT &&
                         frame[layout.frame_owner] >= layout.first_shim_owner;
    const auto code = field_at<uintptr_t>(frame, layout.frame_code) & ~layout.reference_tag_bits;
    if (!is_shim && visit(reinterpret_cast<PyObject*>(code), frame)) return;
  }
}

// For a frame whose code has an argument. It may be a cell, or null after `del`.
inline PyObject* first_argument(const char* frame) {
  const auto reference = field_at<uintptr_t>(frame, kFrameLayout.frame_locals);
  return reinterpret_cast<PyObject*>(reference & ~kFrameLayout.reference_tag_bits);
}

}  // namespace rankscope
