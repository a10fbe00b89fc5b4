#include "python/stacks.h"

#include <pthread.h>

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

// Autograd has a thread for each device, and the threads that one of those starts inherit its name.
bool is_autograd_thread() {
  thread_local const bool is_named_so = [] {
    char name[16] = {};
    pthread_getname_np(pthread_self(), name, sizeof name);
    return starts_with(name, "pt_autograd");
  }();
  return is_named_so;
}

// Adds the thread's frames from its call of the autograd engine outwards. False if it makes none.
bool add_frames_of_backward_call(PyThreadState* thread, RawStack& stack) {
  bool has_call = false;
  walk_frames<DirectMemory>(reinterpret_cast<uintptr_t>(thread), [&](const RawFrame& frame) {
    if (!has_call && frame.code != kCutOff) {
      PyObject* name = reinterpret_cast<PyCodeObject*>(frame.code)->co_name;
      has_call = PyUnicode_CompareWithASCIIString(name, "_engine_run_backward") == 0;
    }
    if (has_call && stack.depth < kDeepestStack) stack.frames[stack.depth++] = frame;
  });
  return has_call;
}

// Native threads add their states without the GIL, but only at the head, and remove them with it.
template <class Condition>
PyThreadState* find_other_thread(PyThreadState* own_thread, Condition condition) {
  PyThreadState* thread = PyInterpreterState_ThreadHead(PyThreadState_GetInterpreter(own_thread));
  while (thread && (thread == own_thread || !condition(thread)))
    thread = PyThreadState_Next(thread);
  return thread;
}

}  // namespace

StackId current_stack(Recorder& recorder, StackPriority priority) {
  // At exit the interpreter frees the states of daemon threads that are still in native code.
  if (interpreter_is_exiting()) return 0;
  return stack_of(recorder, PyGILState_GetThisThreadState(), priority);
}

StackId attributed_stack(Recorder& recorder) {
  static uint64_t last_caller = 1;  // the main thread
  PyThreadState* own_thread = PyThreadState_Get();
  if (!is_autograd_thread()) {
    if (const StackId id = stack_of(recorder, own_thread, StackPriority::kEvidence)) {
      last_caller = PyThreadState_GetID(own_thread);
      return id;
    }
  }
  RawStack stack;
  if (!read_stack<DirectMemory>(reinterpret_cast<uintptr_t>(own_thread), stack)) return 0;
  const auto add_call = [&](PyThreadState* thread) {
    return add_frames_of_backward_call(thread, stack);
  };
  PyThreadState* likely_caller = find_other_thread(
      own_thread, [](PyThreadState* thread) { return PyThreadState_GetID(thread) == last_caller; });
  const bool has_caller =
      (likely_caller && add_call(likely_caller)) || find_other_thread(own_thread, add_call);
  if (!has_caller && !stack.depth)
    return stack_of(recorder, likely_caller, StackPriority::kEvidence);
  NameBuffer names;
  return intern_stack<DirectMemory>(recorder, stack, StackPriority::kEvidence, names);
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
