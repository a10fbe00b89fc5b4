#include "python/stacks.h"

#include "python/frame_walk.h"
#include "text/prefix.h"

namespace rankscope {
namespace {

std::atomic<const std::vector<std::string>*> own_folders{nullptr};

// Apart, so that its large buffers stay off the fast path's stack frame.
[[gnu::noinline]] StackId intern_new_stack(Recorder& recorder, uintptr_t thread_state,
                                           uint64_t hash, StackPriority priority) {
  RawStack stack;
  NameBuffer names;
  if (!read_stack<DirectMemory>(thread_state, stack)) return 0;
  const StackId id = intern_stack<DirectMemory>(recorder, stack, priority, names);
  if (id) recorder.stacks.remember(hash, id);
  return id;
}

StackId stack_of(Recorder& recorder, PyThreadState* thread, StackPriority priority) {
  const auto thread_state = reinterpret_cast<uintptr_t>(thread);
  uint64_t hash = 0;
  const auto add = [&](const RawFrame& frame) { hash = (hash << 7 | hash >> 57) * 5 + frame.key; };
  if (!thread || !walk_frames<DirectMemory>(thread_state, add) || !hash) return 0;
  hash = mix(3, hash);
  if (const auto known = recorder.stacks.recall(hash)) return *known;
  return intern_new_stack(recorder, thread_state, hash, priority);
}

}  // namespace

StackId current_stack(Recorder& recorder, StackPriority priority) {
  // At exit the interpreter frees the states of daemon threads that are still in native code.
  if (interpreter_is_exiting()) return 0;
  return stack_of(recorder, PyGILState_GetThisThreadState(), priority);
}

StackId attributed_stack(Recorder& recorder) {
  static uint64_t last_with_frames = 1;  // the main thread
  PyThreadState* own = PyThreadState_Get();
  if (const StackId id = stack_of(recorder, own, StackPriority::kEvidence)) {
    last_with_frames = PyThreadState_GetID(own);
    return id;
  }
  // Native threads add their states without the GIL, but only at the head, and remove them with it.
  PyThreadState* thread = PyInterpreterState_ThreadHead(PyThreadState_GetInterpreter(own));
  while (thread && PyThreadState_GetID(thread) != last_with_frames) {
    thread = PyThreadState_Next(thread);
  }
  return stack_of(recorder, thread, StackPriority::kEvidence);
}

void hide_folders(const std::vector<std::string>& folders) {
  if (!own_folders) own_folders = new std::vector(folders);
}

bool is_own_file(std::string_view file) {
  const auto* folders = own_folders.load();
  return folders && std::any_of(folders->begin(), folders->end(), [&](const std::string& folder) {
           return starts_with(file, folder);
         });
}

}  // namespace rankscope
