#include "values/tap.h"

#include <cmath>
#include <unordered_map>

#include "python/own_frames.h"

namespace nb = nanobind;

namespace rankscope::values {
namespace {

using namespace torch_abi;

constexpr size_t kMostChecks = 4, kMostNames = 1 << 14;
// An unboxed call keeps its RecordFunction and its boxed arguments in one C++ stack frame.
constexpr intptr_t kOneFrameBytes = 4096;

struct ThreadState {
  std::unordered_map<uint64_t, Operator> operators;
  const RecordFunction* open = nullptr;  // whatever runs inside it is its own business
  const RecordFunction* outermost = nullptr;
  const RecordFunction* functional = nullptr;
  int unobserved = 0;
  Call call{};
};

// On the heap and behind a plain pointer: operators may still run while thread-locals are
// destroyed.
thread_local ThreadState* own_state = nullptr;

ThreadState& state() {
  struct Owner {
    ~Owner() { delete std::exchange(own_state, nullptr); }
  };
  if (!own_state) {
    thread_local Owner owner;
    own_state = new ThreadState;
  }
  return *own_state;
}

std::atomic<const Check*> checks[kMostChecks];
bool check_needs_results[kMostChecks];
Callback describer;
CallbackHandle callback_handle = 0;
const char* (*overload_of)(const RecordFunction*) = nullptr;

// For a torch too old to tell. The arguments follow a variant of a label and a schema's address,
// and a sequence number. A schema starts with two strings, each led by a pointer to its text.
template <size_t kStringBytes>
const char* overload_in_schema(const RecordFunction* function) {
  const char* which = reinterpret_cast<const char*>(function) + layout.call_inputs - 16;
  if (*which != 1) return "";
  return field_at<const char*>(field_at<const char*>(which - kStringBytes, 0), kStringBytes);
}

template <class Hook, class Argument>
void tell_checks(Hook Check::* hook, Recorder& recorder, const Argument& argument) {
  for (const auto& slot : checks) {
    const Check* check = slot.load(std::memory_order_acquire);
    if (check && check->*hook) (check->*hook)(recorder, argument);
  }
}

const Operator& operator_of(ThreadState& thread, const RecordFunction& function) {
  static const Operator unknown;
  const std::string_view name = library().name_of(&function), overload = overload_of(&function);
  const std::hash<std::string_view> hash;
  const uint64_t key = hash(name) + (overload.empty() ? 0 : 31 * hash(overload));
  if (const auto known = thread.operators.find(key); known != thread.operators.end()) {
    return known->second;
  }
  if (thread.operators.size() >= kMostNames) return unknown;
  Operator& op = thread.operators[key];
  with_python([&] {
    const nb::object description = describer.get()(nb::bytes(name.data(), name.size()),
                                                   nb::bytes(overload.data(), overload.size()));
    if (description.is_none()) return;
    op.number = nb::cast<uint32_t>(description[0]);
    op.name = name.substr(name.rfind("aten::", 0) == 0 ? 6 : 0);
    op.role = Role{nb::cast<uint8_t>(description[1])};
    op.results = nb::cast<uint8_t>(description[2]);
    for (const nb::handle use : description[3]) {
      op.uses.push_back(Use{nb::cast<uint8_t>(use)});
      op.writes |= op.uses.back() >= Use::kUpdate;
    }
    op.draws = nb::cast<bool>(description[4]);
    op.meaningful_results = nb::cast<uint8_t>(description[5]);
  });
  return op;
}

// False if a tensor is wrapped. The operators that its wrapper calls are then looked at instead.
bool read_arguments(const RecordFunction& function, const Operator& op, Call& call) {
  const auto* object = reinterpret_cast<const char*>(&function);
  const auto* first = field_at<const Boxed*>(object, layout.call_inputs);
  const auto count = field_at<size_t>(object, layout.call_inputs + sizeof first);
  if (count < op.uses.size()) return false;
  call.arguments.clear();
  call.results.clear();
  call.has_non_finite_scalar = false;
  call.arguments_outlive = std::abs(reinterpret_cast<intptr_t>(first) -
                                    reinterpret_cast<intptr_t>(object)) < kOneFrameBytes;
  const Boxed* value = first + count - op.uses.size();  // the interpreter's stack holds more
  call.boxed = {value, first + count};
  call.meaningful_results = 0;
  for (const Use use : op.uses) {
    if (value->tag == layout.double_tag) {
      const auto number = field_at<double>(reinterpret_cast<const char*>(value), 0);
      call.has_non_finite_scalar |= !std::isfinite(number);
    }
    if (!add_operands(*value++, use, call.arguments)) return false;
  }
  return true;
}

void read_results(const RecordFunction& function, Call& call) {
  const auto all =
      field_at<BoxedRange>(reinterpret_cast<const char*>(&function), layout.call_outputs);
  if (all.size() < call.op->results) return;
  const Boxed* first = all.last - call.op->results;
  for (size_t index = 0; index < call.op->results; ++index) {
    add_operands(first[index], Use::kOverwrite, call.results);
    if (index < call.op->meaningful_results) call.meaningful_results = call.results.size();
  }
}

// A backend's workers have no Python thread. What they do to a tensor is the collective itself.
bool runs_job_code() { return !interpreter_is_exiting() && PyGILState_GetThisThreadState(); }

std::unique_ptr<ObserverContext> on_start(const RecordFunction& function) {
  Recorder* recorder = Recorder::active();
  if (!recorder || !runs_job_code()) return nullptr;
  ThreadState& thread = state();
  if (thread.unobserved || thread.open) return nullptr;
  const Operator& op = operator_of(thread, function);
  if (op.role == Role::kBackwardNode || op.role == Role::kCompiled) {
    tell_checks(&Check::announce, *recorder, op);
    return nullptr;
  }
  if (!op.number) return nullptr;  // a label, such as that of an autograd.Function
  if (!thread.outermost) {
    thread.outermost = &function;
    thread.call.outermost = &op;
  }
  if (op.role == Role::kFunctional && !thread.functional) thread.functional = &function;
  if (op.role == Role::kTransparent || op.role == Role::kFunctional) return nullptr;
  if (op.role != Role::kIgnored && !read_arguments(function, op, thread.call)) return nullptr;
  thread.open = &function;
  thread.call.op = &op;
  if (op.role != Role::kIgnored) tell_checks(&Check::begin, *recorder, thread.call);
  return nullptr;
}

void on_end(const RecordFunction& function, ObserverContext*) {
  ThreadState* thread = own_state;
  if (!thread) return;
  // An operator that raised has no results, and leaves its arguments half written.
  Recorder* recorder = std::uncaught_exceptions() ? nullptr : Recorder::active();
  if (thread->open == &function) {
    thread->open = nullptr;
    if (recorder && thread->call.op->role != Role::kIgnored) {
      read_results(function, thread->call);
      tell_checks(&Check::end, *recorder, thread->call);
    }
  }
  if (thread->functional == &function) thread->functional = nullptr;
  if (thread->outermost == &function) {
    thread->outermost = nullptr;
    if (recorder) tell_checks(&Check::after_any, *recorder, *thread->call.outermost);
  }
}

CallbackHandle add_callback(RecordFunctionCallback callback, bool needs_results) {
  callback.scopes[static_cast<int>(Scope::kOperator)] = true;
  callback.needs_inputs = true;
  callback.needs_outputs = needs_results;
  return library().add_global_callback(callback);
}

void register_anew() {
  if (callback_handle) library().remove_callback(std::exchange(callback_handle, 0));
  bool any = false, needs_results = false;
  for (size_t index = 0; index < kMostChecks; ++index) {
    any |= checks[index] != nullptr;
    needs_results |= checks[index] && check_needs_results[index];
  }
  if (any) callback_handle = add_callback({&on_start, &on_end}, needs_results);
}

thread_local PyObject* inspector = nullptr;

void inspect_call(const RecordFunction& function, ObserverContext* = nullptr) {
  if (inspector)
    with_python([&] { nb::handle{inspector}(reinterpret_cast<uintptr_t>(&function)); });
}

int raise_in_job(void* pending) {
  const std::unique_ptr<nb::python_error> error(static_cast<nb::python_error*>(pending));
  error->restore();
  return -1;
}

}  // namespace

void set_describer(nb::handle describe) {
  if (void* exported = find_symbol("_ZNK2at14RecordFunction13overload_nameEv")) {
    overload_of = reinterpret_cast<decltype(overload_of)>(exported);
  } else {
    const bool has_old_strings = find_symbol("_ZN2at14RecordFunction6beforeESsl");
    overload_of = has_old_strings ? &overload_in_schema<8> : &overload_in_schema<32>;
  }
  describer.set(describe);
}

void add_check(const Check& check, bool needs_results) {
  for (size_t index = 0; index < kMostChecks; ++index) {
    if (checks[index] && checks[index] != &check) continue;
    check_needs_results[index] = needs_results;
    checks[index] = &check;
    break;
  }
  register_anew();
}

void remove_check(const Check& check) {
  for (auto& slot : checks) {
    if (slot == &check) slot = nullptr;
  }
  register_anew();
}

void probe(nb::handle work, nb::handle inspect) {
  struct Probing {
    CallbackHandle handle;
    ~Probing() {
      library().remove_callback(handle);
      inspector = nullptr;
    }
  };
  const auto start = [](const RecordFunction& function) -> std::unique_ptr<ObserverContext> {
    inspect_call(function);
    return nullptr;
  };
  const Probing probing{add_callback({start, &inspect_call}, true)};
  inspector = inspect.ptr();
  work();
}

Unobserved::Unobserved() { ++state().unobserved; }
Unobserved::~Unobserved() { --state().unobserved; }

bool is_observed() { return runs_job_code() && !state().unobserved; }
bool inside_functional_collective() { return state().functional; }
bool inside_operator() { return state().open && state().call.op->role != Role::kIgnored; }

void with_python(void (*work)(void*), void* context) {
  if (!runs_job_code()) return;
  const Unobserved unobserved;
  const nb::gil_scoped_acquire gil;
  const nb::error_scope pending_error;
  try {
    work(context);
  } catch (nb::python_error& error) {
    auto pending = std::make_unique<nb::python_error>(std::move(error));
    if (Py_AddPendingCall(&raise_in_job, pending.get()) == 0) pending.release();
  }
}

}  // namespace rankscope::values
