#include "python/caught_errors.h"

#include <frameobject.h>

#include <map>

#include "python/frame_walk.h"
#include "recorder/notes.h"
#include "text/json.h"
#include "text/prefix.h"

namespace rankscope {
namespace {

constexpr int kMostNotesOfALine = 8;  // one that catches more often does so by design
constexpr size_t kMostLines = 4096;
constexpr int kMostNotes = 256;
constexpr size_t kDeepest = 64;
constexpr size_t kLongestMessage = 200;

struct Watch {
  std::map<PyTypeObject*, destructor> originals;
  std::vector<std::string> ignored_folders;
  std::map<std::pair<const void*, int>, int> notes_left;  // by the catching code and instruction
  int notes = 0;
  bool is_on = false;
};

Watch& watch = *new Watch;  // exceptions are still freed while statics are destroyed

// Without a call into Python, which could run a signal handler or replace a pending error.
std::string_view text_of(PyObject* object, NameBuffer& buffer) {
  if (!PyUnicode_CheckExact(object)) return {};
  return read_name<DirectMemory>(reinterpret_cast<uintptr_t>(object), buffer);
}

// The frame keeps it alive.
PyCodeObject* code_of(PyTracebackObject* entry) {
  PyCodeObject* code = PyFrame_GetCode(entry->tb_frame);
  Py_DECREF(code);
  return code;
}

StackId intern_traceback(Recorder& recorder, PyTracebackObject* entry) {
  NameBuffer buffer;
  StackId stack = 0;
  for (size_t depth = 0; entry && depth < kDeepest; entry = entry->tb_next, ++depth) {
    if (!entry->tb_frame) break;  // the garbage collector is taking the traceback apart
    PyCodeObject* code = code_of(entry);
    const std::string_view file = text_of(code->co_filename, buffer);
    if (is_own_file(file)) continue;
    const StringId file_id = recorder.strings.intern_for_frame(file);
    const StringId function = recorder.strings.intern_for_frame(text_of(code->co_name, buffer));
    const int line = PyCode_Addr2Line(code, entry->tb_lasti);
    stack = recorder.stacks.intern({stack, file_id, function, line}, StackPriority::kSample);
    if (!stack) break;
  }
  return stack;
}

std::string message_of(PyBaseExceptionObject* error) {
  NameBuffer buffer;
  const bool has_arguments = error->args && PyTuple_CheckExact(error->args);
  for (Py_ssize_t index = 0; has_arguments && index < PyTuple_GET_SIZE(error->args); ++index) {
    PyObject* argument = PyTuple_GET_ITEM(error->args, index);
    if (PyUnicode_CheckExact(argument) && PyUnicode_IS_COMPACT_ASCII(argument)) {
      const size_t length = PyUnicode_GET_LENGTH(argument);
      return {static_cast<char*>(PyUnicode_DATA(argument)), std::min(length, kLongestMessage)};
    }
    if (const auto text = text_of(argument, buffer); !text.empty()) {
      return std::string(text.substr(0, kLongestMessage));
    }
  }
  return {};
}

bool is_ignored(PyCodeObject* code) {
  NameBuffer buffer;
  const std::string_view file = text_of(code->co_filename, buffer);
  return is_own_file(file) ||
         std::any_of(watch.ignored_folders.begin(), watch.ignored_folders.end(),
                     [&](const std::string& folder) { return starts_with(file, folder); });
}

void note_if_caught(PyBaseExceptionObject* error) {
  if (PyInterpreterState_Get() != PyInterpreterState_Main()) return;  // its GIL may be another
  Recorder* recorder = Recorder::active();
  auto* catcher = reinterpret_cast<PyTracebackObject*>(error->traceback);
  if (!recorder || !catcher || !PyTraceBack_Check(error->traceback) || !catcher->tb_frame) return;
  // Until the first collective or step, it is imports and set-up that catch errors.
  if (!load_relaxed(recorder->header().activity) && !recorder->step()) return;
  if (watch.notes >= kMostNotes || interpreter_is_exiting()) return;
  if (watch.notes_left.size() >= kMostLines) watch.notes_left.clear();
  PyCodeObject* code = code_of(catcher);
  const auto [line, is_new] = watch.notes_left.try_emplace({code, catcher->tb_lasti}, 0);
  const bool is_interrupt = reinterpret_cast<PyObject*>(Py_TYPE(error)) == PyExc_KeyboardInterrupt;
  if (is_interrupt || (is_new && !is_ignored(code))) line->second = kMostNotesOfALine;
  if (!line->second) return;
  --line->second;
  ++watch.notes;
  write_note(*recorder, "caught",
             R"("error_type":)" + json_string(Py_TYPE(error)->tp_name) + R"(,"message":)" +
                 json_string(message_of(error)) + R"(,"stack":)" +
                 std::to_string(intern_traceback(*recorder, catcher)));
}

destructor original_of(PyTypeObject* type) {
  while (!watch.originals.count(type)) type = type->tp_base;
  return watch.originals[type];
}

void free_error(PyObject* error) {
  // The original guards against deep chains of exceptions only while it is the type's own.
  PyObject_GC_UnTrack(error);
  Py_TRASHCAN_BEGIN(error, free_error);
  try {
    if (watch.is_on) note_if_caught(reinterpret_cast<PyBaseExceptionObject*>(error));
  } catch (const std::bad_alloc&) {
  }
  PyObject_GC_Track(error);  // as the original expects to find it
  original_of(Py_TYPE(error))(error);
  Py_TRASHCAN_END;
}

}  // namespace

void watch_caught_errors(const std::vector<PyTypeObject*>& types,
                         const std::vector<std::string>& ignored_folders) {
  watch.ignored_folders = ignored_folders;
  watch.is_on = true;
  for (PyTypeObject* type : types) {
    if (PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE)) continue;  // its original would call us back
    if (type->tp_dealloc != &free_error) watch.originals[type] = type->tp_dealloc;
    type->tp_dealloc = &free_error;
  }
}

void unwatch_caught_errors() {
  watch.is_on = false;
  for (const auto& [type, original] : watch.originals) type->tp_dealloc = original;
}

}  // namespace rankscope
