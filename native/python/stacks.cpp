#include "python/stacks.h"

#include <pthread.h>

#include <memory>

#include "python/frame_walk.h"
#include "text/prefix.h"

namespace rankscope {
namespace {

constexpr char kBackwardFunction[] = "_engine_run_backward";

std::atomic<const std::vector<std::string>*> own_folders{nullptr};
// The thread that is likeliest to have called `backward`. It may have ended since.
std::atomic<uint64_t> last_caller_id{1};  // the main thread
std::atomic<uintptr_t> last_caller_state{0};

void remember_caller(PyThreadState* thread) {
  last_caller_id.store(PyThreadState_GetID(thread), std::memory_order_relaxed);
  last_caller_state.store(reinterpret_cast<uintptr_t>(thread), std::memory_order_relaxed);
}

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
      has_call = PyUnicode_CompareWithASCIIString(name, kBackwardFunction) == 0;
    }
    if (has_call && stack.depth < kDeepestStack) stack.frames[stack.depth++] = frame;
  });
  return has_call;
}

// The caller waits in the engine, so its frames from there outwards stand still for the whole pass.
struct BackwardCaller {
  int pass = -1;
  RawStack stack;

  // Through the kernel, since an error on another thread lets the caller go on, or end.
  bool read(NameBuffer& names) {
    const uintptr_t thread = last_caller_state.load(std::memory_order_relaxed);
    if (!thread || !read_stack<GuardedMemory>(thread, stack)) return false;
    RawFrame* const end = stack.frames + stack.depth;
    RawFrame* const call = std::find_if(stack.frames, end, [&](const RawFrame& frame) {
      const auto name = read_pointer<GuardedMemory>(frame.code + offsetof(PyCodeObject, co_name));
      return read_name<GuardedMemory>(name, names) == kBackwardFunction;
    });
    std::move(call, end, stack.frames);
    stack.depth = end - call;
    return stack.depth > 0;
  }
};

[[gnu::noinline]] std::optional<StackId> stack_in_backward(Recorder& recorder,
                                                           PyThreadState* own_thread, int pass) {
  thread_local const auto caller = std::make_unique<BackwardCaller>();
  NameBuffer names;
  if (pass < 0 || pass != caller->pass) {
    caller->pass = -1;
    if (!caller->read(names)) return std::nullopt;
    caller->pass = pass;
  }
  RawStack stack;
  stack.depth = 0;
  if (own_thread && !read_stack<DirectMemory>(reinterpret_cast<uintptr_t>(own_thread), stack)) {
    return std::nullopt;
  }
  for (size_t index = 0; index < caller->stack.depth && stack.depth < kDeepestStack; ++index) {
    stack.frames[stack.depth++] = caller->stack.frames[index];
  }
  return intern_stack<GuardedMemory>(recorder, stack, StackPriority::kEvidence, names);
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
  PyThreadState* own_thread = PyThreadState_Get();
  if (!is_autograd_thread()) {
    if (const StackId id = stack_of(recorder, own_thread, StackPriority::kEvidence)) {
      remember_caller(own_thread);
      return id;
    }
  }
  RawStack stack;
  if (!read_stack<DirectMemory>(reinterpret_cast<uintptr_t>(own_thread), stack)) return 0;
  const auto add_call = [&](PyThreadState* thread) {
    const bool has_call = add_frames_of_backward_call(thread, stack);
    if (has_call) remember_caller(thread);
    return has_call;
  };
  PyThreadState* likely_caller = find_other_thread(own_thread, [](PyThreadState* thread) {
    return PyThreadState_GetID(thread) == last_caller_id;
  });
  const bool has_caller =
      (likely_caller && add_call(likely_caller)) || find_other_thread(own_thread, add_call);
  if (!has_caller && !stack.depth)
    return stack_of(recorder, likely_caller, StackPriority::kEvidence);
  NameBuffer names;
  return intern_stack<DirectMemory>(recorder, stack, StackPriority::kEvidence, names);
}

std::optional<StackId> attributed_stack_without_gil(Recorder& recorder, int (*backward_pass)()) {
  if (!kFrameLayout.known) return 0;
  PyThreadState* own_thread = PyGILState_GetThisThreadState();
  if (is_autograd_thread()) return stack_in_backward(recorder, own_thread, backward_pass());
  const StackId id = stack_of(recorder, own_thread, StackPriority::kEvidence);
  if (!id) return std::nullopt;
  remember_caller(own_thread);
  return id;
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
