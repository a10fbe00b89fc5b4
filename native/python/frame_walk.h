// Walks a thread's Python frames and interns them, with no GIL and no allocation.
#pragma once

#include "python/code_object.h"
#include "python/frame_layout.h"
#include "recorder/recorder.h"

namespace rankscope {

inline constexpr size_t kDeepestStack = 256;  // a deeper one keeps its innermost frames
inline constexpr uintptr_t kCutOff = 1;       // in place of a code object: outer frames follow

struct RawFrame {
  uint64_t key;
  uintptr_t code;
  int32_t instruction;
};

struct RawStack {
  RawFrame frames[kDeepestStack + 1];  // innermost first
  size_t depth;
};

// Whether the file is one of rankscope's own, whose frames are left out.
bool is_own_file(std::string_view file);

inline constexpr size_t kCodeBytes = sizeof(PyCodeObject);

inline bool interpreter_is_exiting() {
#if PY_MINOR_VERSION >= 13
  return Py_IsFinalizing();
#else
  return _Py_IsFinalizing();
#endif
}

inline uintptr_t code_pointer(const char* code, size_t offset) {
  return field_at<uintptr_t>(code, offset);
}

// Another process has the type at another address, so a `Memory` that reads one overrides this.
template <class Memory>
uintptr_t code_type_in() {
  return reinterpret_cast<uintptr_t>(&PyCode_Type);
}

// Calls `visit` with each frame, innermost first. False if the frames were torn.
template <class Memory, class Visit>
bool walk_frames(uintptr_t thread_state, Visit&& visit) {
  const FrameLayout& layout = kFrameLayout;
  if (!layout.known) return false;
  uintptr_t address = read_pointer<Memory>(thread_state + layout.thread_frame);
  if (address && layout.cframe_frame != RANKSCOPE_ABSENT) {
    address = read_pointer<Memory>(address + layout.cframe_frame);
  }
  char frame_buffer[128], code_buffer[kCodeBytes];
  for (size_t seen = 0; address && seen < kDeepestStack; ++seen) {
    const char* frame = Memory::view(address, layout.frame_bytes, frame_buffer);
    if (!frame) return false;
    address = field_at<uintptr_t>(frame, layout.frame_previous);
    if (layout.frame_owner != RANKSCOPE_ABSENT &&
        frame[layout.frame_owner] >= layout.first_shim_owner) {
      continue;
    }
    RawFrame raw;
    raw.code = field_at<uintptr_t>(frame, layout.frame_code) & ~layout.reference_tag_bits;
    const char* code = Memory::view(raw.code, kCodeBytes, code_buffer);
    if (!code || code_pointer(code, offsetof(PyObject, ob_type)) != code_type_in<Memory>()) {
      return false;
    }
    if (layout.code_bytecode == RANKSCOPE_ABSENT) {
      raw.instruction = field_at<int>(frame, layout.frame_instruction);
    } else {
      const auto pointer = field_at<uintptr_t>(frame, layout.frame_instruction);
      const auto index = static_cast<intptr_t>(pointer - raw.code - layout.code_bytecode) / 2;
      if (index < -1 || index > field_at<Py_ssize_t>(code, offsetof(PyVarObject, ob_size))) {
        return false;
      }
      // Python hides a frame that has not begun, such as the one that 3.13 puts under `__init__`.
      if (index < field_at<int>(code, layout.code_first_traceable)) continue;
      raw.instruction = static_cast<int32_t>(index);
    }
    // A freed code object's address gets reused, but hardly with the same file, name and lines.
    raw.key = mix(raw.code ^ code_pointer(code, offsetof(PyCodeObject, co_filename)) << 16,
                  code_pointer(code, offsetof(PyCodeObject, co_linetable)) << 8 ^
                      code_pointer(code, offsetof(PyCodeObject, co_name)) << 24) +
              raw.instruction +
              (uint64_t{field_at<uint32_t>(code, offsetof(PyCodeObject, co_firstlineno))} << 32);
    visit(raw);
  }
  if (address) visit(RawFrame{kCutOff, kCutOff, 0});
  return true;
}

template <class Memory>
bool read_stack(uintptr_t thread_state, RawStack& stack) {
  stack.depth = 0;
  return walk_frames<Memory>(thread_state,
                             [&](const RawFrame& frame) { stack.frames[stack.depth++] = frame; });
}

// The stack that `frame` makes on top of `caller`, or nothing if it cannot be read or stored.
template <class Memory>
std::optional<StackId> intern_frame(Recorder& recorder, StackId caller, const RawFrame& frame,
                                    StackPriority priority, NameBuffer& names) {
  const auto stored = [&](const StackNode& node) {
    const StackId id = recorder.stacks.intern(node, priority);
    return id ? std::optional(id) : std::nullopt;
  };
  if (frame.code == kCutOff) {
    return stored({0, 0, recorder.strings.intern_for_frame("(outer frames left out)"), 0});
  }
  char buffer[kCodeBytes];
  const char* code = Memory::view(frame.code, kCodeBytes, buffer);
  if (!code) return std::nullopt;
  const auto name_at = [&](size_t at) { return read_name<Memory>(code_pointer(code, at), names); };
  const std::string_view file = name_at(offsetof(PyCodeObject, co_filename));
  if (is_own_file(file)) return caller;
  StackNode node{caller, recorder.strings.intern_for_frame(file), 0, 0};
  node.function = recorder.strings.intern_for_frame(name_at(offsetof(PyCodeObject, co_name)));
  node.line = line_of<Memory>(code_pointer(code, offsetof(PyCodeObject, co_linetable)),
                              field_at<int>(code, offsetof(PyCodeObject, co_firstlineno)),
                              frame.instruction);
  return stored(node);
}

// 0 if it cannot be stored whole: a part of a stack would name the wrong line.
template <class Memory>
StackId intern_stack(Recorder& recorder, const RawStack& stack, StackPriority priority,
                     NameBuffer& names) {
  StackId id = 0;
  uint64_t hash = 2;
  for (size_t index = stack.depth; index-- > 0;) {
    hash = mix(hash, stack.frames[index].key);
    auto next = recorder.stacks.recall(hash);
    if (!next) {
      next = intern_frame<Memory>(recorder, id, stack.frames[index], priority, names);
      if (!next) return 0;
      recorder.stacks.remember(hash, *next);
    }
    id = *next;
  }
  return id;
}

}  // namespace rankscope
