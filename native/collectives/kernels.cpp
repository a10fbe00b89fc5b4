#include "collectives/kernels.h"

#include <array>
#include <stdexcept>
#include <utility>

#include "capture/backend_call.h"
#include "nccl/counters.h"
#include "python/frame_walk.h"

namespace rankscope::collectives {
namespace {

using namespace torch_abi;

constexpr size_t kMostOperators = 48;

// Written before a kernel is registered, and never destroyed: daemon threads call at exit too.
const Dispatcher* dispatcher = nullptr;
DispatchKey python_kernel_key = 0;
std::optional<Operator> operators[kMostOperators];

std::atomic<Hook*> current_hook{nullptr};
std::atomic<int> calls_in_progress{0};
thread_local const RouteKey* pending_route = nullptr;

// Python ends a daemon thread by unwinding it, which `catch (...)` must not stop.
template <class Action>
struct AtExit {
  Action action;
  ~AtExit() { action(); }
};

template <class Action>
AtExit(Action) -> AtExit<Action>;

struct BoxedCall {
  const OperatorHandle& handle;
  KeySet keys;
  ArgumentVector* stack;

  KeySet onward_keys() const { return dispatcher->below_backend_select(keys); }
  void to_backend() const { dispatcher->redispatch(handle, onward_keys(), stack); }

  void to_python(const RouteKey* route) const {
    const RouteKey* outer = std::exchange(pending_route, route);
    const AtExit restore{[&] { pending_route = outer; }};
    if (!dispatcher->call_kernel_at(python_kernel_key, handle, keys, stack)) to_backend();
  }
};

std::optional<RouteKey> route_of(const Operator& op, const CallArguments& arguments, KeySet keys) {
  if (!dispatcher->is_only_dense(keys)) return std::nullopt;
  const TensorBody* tensor = arguments.first_tensor();
  if (!tensor || !tensor->has_device) return std::nullopt;
  const Device device{tensor->device_type, tensor->device_index};
  return RouteKey{arguments.process_group(), keys, arguments.peer(), op.op, device};
}

void run_blocking(const BoxedCall& call, CollectiveLog& log, RecordId id) {
  auto outcome = CollectiveState::kFailed;
  log.mark(id, CollectiveState::kStarted);
  const AtExit finish{[&] { log.mark(id, outcome); }};
  call.to_backend();
  outcome = CollectiveState::kDone;
}

void hand_over(const BoxedCall& call, CollectiveLog& log, RecordId id, uint16_t flags) {
  bool raised = true;
  const BackendCall backend_call(log, id, flags);
  const AtExit finish{[&] { backend_call.end(raised); }};
  call.to_backend();
  raised = false;
}

void observe(const std::optional<Operator>& op, const BoxedCall& call) {
  calls_in_progress.fetch_add(1, std::memory_order_relaxed);
  const AtExit leave{[] { calls_in_progress.fetch_sub(1, std::memory_order_relaxed); }};
  Hook* hook = current_hook.load(std::memory_order_acquire);
  if (!hook || Recorder::active() != &hook->log.recorder || interpreter_is_exiting()) {
    return call.to_backend();
  }
  if (!op) return call.to_python(nullptr);
  const CallArguments arguments(*op, *call.stack);
  const auto route = route_of(*op, arguments, call.onward_keys());
  if (!route) return call.to_python(nullptr);
  const auto record = hook->describe(*route, arguments);
  if (!record) return call.to_python(&*route);

  const RecordId id = hook->log.issue(*record);
  if (op->blocks) return run_blocking(call, hook->log, id);
  hand_over(call, hook->log, id, record->flags);
  nccl::follow_native_call(id, record->group);
}

template <size_t kSlot>
void kernel(void*, const OperatorHandle& handle, KeySet keys, ArgumentVector* stack) {
  observe(operators[kSlot], {handle, keys, stack});
}

template <size_t... kSlots>
constexpr std::array<BoxedFunction*, kMostOperators> all_kernels(std::index_sequence<kSlots...>) {
  return {&kernel<kSlots>...};
}

}  // namespace

void prepare_kernels(KeyNumbers numbers, DispatchKey python_key) {
  if (dispatcher) return;
  python_kernel_key = python_key;
  dispatcher = new Dispatcher(numbers);
}

void register_kernel(void* library, const std::string& name, const std::optional<Operator>& op) {
  static constexpr auto kKernels = all_kernels(std::make_index_sequence<kMostOperators>());
  static auto& slots = *new std::map<std::string, size_t>;
  if (!slots.count(name)) {
    if (slots.size() == kMostOperators) throw std::runtime_error("torch has too many collectives");
    operators[slots.size()] = op;
    slots.emplace(name, slots.size());
  }
  dispatcher->register_kernel(library, name.c_str(), kKernels[slots[name]]);
}

void set_hook(Hook* hook) { current_hook = hook; }
bool has_calls_in_progress() { return calls_in_progress > 0; }
const RouteKey* route_in_python() { return pending_route; }

}  // namespace rankscope::collectives
