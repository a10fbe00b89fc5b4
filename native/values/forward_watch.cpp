#include "values/forward_watch.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "python/own_frames.h"

namespace nb = nanobind;

namespace rankscope::values {
namespace {

using namespace torch_abi;

constexpr size_t kMostReports = 64;

Callback report;
std::atomic<const PyObject*> module_call{nullptr};
bool (*is_grad_enabled)() = nullptr;
CallbackHandle handle = 0;  // only used with the GIL
std::atomic<uint64_t> round{0};

struct ThreadState {
  uint64_t round;
  size_t reports;
  uintptr_t reported[kMostReports];
  const RecordFunction* dropout;
};

thread_local ThreadState thread;

const char* outermost_module_call() {
  const PyObject* wanted = module_call.load(std::memory_order_relaxed);
  const char* outermost = nullptr;
  search_frames(own_position().frame, [&](const PyObject* code, const char* frame) {
    if (code == wanted) outermost = frame;
    return false;
  });
  return outermost;
}

// `aten::dropout` is called in evaluation mode too, but then draws nothing.
bool drops_out(const RecordFunction& function) {
  const char* name = library().name_of(&function);
  if (std::strcmp(name, "aten::native_dropout") == 0) return true;
  if (!thread.dropout && std::strstr(name, "dropout")) thread.dropout = &function;
  return thread.dropout && std::strcmp(name, "aten::bernoulli_") == 0;
}

bool is_first_report(uintptr_t key) {
  if (const uint64_t current = round.load(); std::exchange(thread.round, current) != current) {
    thread.reports = 0;
  }
  uintptr_t* const end = thread.reported + thread.reports;
  if (thread.reports == kMostReports || std::find(thread.reported, end, key) != end) return false;
  thread.reported[thread.reports++] = key;
  return true;
}

std::unique_ptr<ObserverContext> on_start(const RecordFunction& function) {
  const char* frame = outermost_module_call();
  if (!frame || !Recorder::active() || !is_observed()) return nullptr;
  // The frame's variables are `self`, `args` and `kwargs`.
  PyObject* module = first_argument(frame);
  PyObject* args = first_argument(frame + sizeof(PyObject*));
  PyObject* kwargs = first_argument(frame + 2 * sizeof(PyObject*));
  if (!module || !args || !kwargs) return nullptr;
  const bool has_gradients = is_grad_enabled(), dropout = !has_gradients && drops_out(function);
  if (is_first_report(reinterpret_cast<uintptr_t>(module) + has_gradients + 2 * dropout)) {
    with_python([&] {
      report.get()(nb::handle(module), nb::handle(args), nb::handle(kwargs), has_gradients,
                   dropout);
    });
  }
  return nullptr;
}

void on_end(const RecordFunction& function, ObserverContext*) {
  if (thread.dropout == &function) thread.dropout = nullptr;
}

}  // namespace

void start_forward_watch(nb::handle call, nb::handle report_to) {
  is_grad_enabled = function_named<bool()>("_ZN3c108GradMode10is_enabledEv");
  module_call = call.inc_ref().ptr();
  report.set(report_to);
}

void watch_forward(bool on) {
  if (on) ++round;
  if (on && !handle) {
    RecordFunctionCallback callback{&on_start, &on_end};
    callback.scopes[static_cast<int>(Scope::kOperator)] = true;
    handle = library().add_global_callback(callback);
  } else if (!on && handle) {
    library().remove_callback(std::exchange(handle, 0));
  }
}

}  // namespace rankscope::values
