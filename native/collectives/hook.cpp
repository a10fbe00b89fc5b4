#include "collectives/hook.h"

#include "device/progress.h"
#include "python/own_frames.h"
#include "python/stacks.h"
#include "torch/abi.h"

namespace rankscope::collectives {
namespace {

using torch_abi::Device;

int64_t coarse_ns() { return read_clock_ns(CLOCK_MONOTONIC_COARSE); }

}  // namespace

Hook::Hook(CollectiveLog& log, PyObject* open_batches, std::vector<std::string> reduce_op_names)
    : log(log),
      open_batches_(Py_NewRef(open_batches)),
      reduce_op_names_(std::move(reduce_op_names)),
      backward_pass_(
          torch_abi::function_named<int()>("_ZN5torch8autograd25get_current_graph_task_idEv")) {
  GuardedMemory::prepare();  // where it fails, Python gets the calls of a device's backward pass
}

std::optional<CollectiveRecord> Hook::describe(const RouteKey& key,
                                               const CallArguments& arguments) {
  const auto hash = arguments.hash();
  if (!hash || is_wanted_by_python()) return std::nullopt;
  std::unique_lock lock(mutex_);
  const auto known = routes_.find(key);
  if (known == routes_.end()) return std::nullopt;
  const Route route = known->second;
  CollectiveRecord record{};
  record.call = id_of(arguments, *hash);
  lock.unlock();

  if (route.on_device) {
    if (!is_plain_launch(key.device)) return std::nullopt;
    record.flags = CollectiveRecord::kOnDevice;
    if (DeviceProgress::follows(key.device)) record.flags |= CollectiveRecord::kFollowed;
  } else {
    record.tag = arguments.tag() & INT32_MAX;  // a device's backend pairs messages by order alone
  }
  const auto stack = attributed_stack_without_gil(log.recorder, backward_pass_);
  if (!stack) return std::nullopt;
  record.stack = *stack;
  record.group = route.group;
  record.peer = route.peer;
  record.op = key.op;
  return record;
}

bool Hook::is_wanted_by_python() const {
  if (has_listeners || is_count_due()) return true;
  const auto exception = reinterpret_cast<uintptr_t>(exception_being_handled());
  return exception && exception != noted_exception;
}

// Neither in a batch nor in a capture. Only CUDA tells of a capture that C++ code has begun.
bool Hook::is_plain_launch(Device device) const {
  const auto batches = load_relaxed(reinterpret_cast<PyDictObject*>(open_batches_)->ma_used);
  if (batches || is_capturing) return false;
  return device.type != Device::kCuda || !torch_abi::cuda_is_capturing().value_or(true);
}

// Shapes that keep changing wrap the ring, so an id is reused only while it is recent.
uint32_t Hook::id_of(const CallArguments& arguments, uint64_t hash) {
  const uint64_t recent = log.calls.capacity() / 2;
  if (call_ids_.size() > recent) call_ids_.clear();
  uint32_t& id = call_ids_[hash];
  if (!id || log.calls.head() - id > recent) {
    id = push_text(log.calls, arguments.text(reduce_op_names_));
  }
  return id;
}

void Hook::learn(const RouteKey& key, const Route& route) {
  const std::lock_guard lock(mutex_);
  routes_[key] = route;
}

void Hook::forget_group(uintptr_t process_group) {
  if (Recorder::latest() != &log.recorder) return;  // after a fork, the lock may be held for ever
  const std::lock_guard lock(mutex_);
  auto route = routes_.lower_bound({process_group, 0, INT64_MIN, 0, {}});
  while (route != routes_.end() && route->first.process_group == process_group) {
    route = routes_.erase(route);
  }
}

void Hook::forget_all() {
  if (Recorder::latest() != &log.recorder) return;
  const std::lock_guard lock(mutex_);
  routes_.clear();
}

void Hook::count_again_after(uint64_t calls, double seconds) {
  due_call_ = log.newest() + calls;
  due_text_ = log.calls.head() + log.calls.capacity() / 4;
  due_ns_ = coarse_ns() + static_cast<int64_t>(seconds * kSecond);
}

bool Hook::is_count_due() const {
  return log.newest() >= due_call_ || log.calls.head() >= due_text_ || coarse_ns() >= due_ns_;
}

}  // namespace rankscope::collectives
