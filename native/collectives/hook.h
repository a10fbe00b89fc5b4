// Records a collective without Python, once Python has seen a call like it.
//
// Only Python knows a group's members and backends. It tells us what it found for the first call on
// each route, and gets every call for which that answer may not hold.
#pragma once

#include <Python.h>

#include <map>
#include <mutex>
#include <unordered_map>

#include "collectives/arguments.h"
#include "device/guard.h"
#include "recorder/collective_log.h"
#include "torch/dispatcher.h"

namespace rankscope::collectives {

// All that decides on a call's group, peer and flags in the dump.
struct RouteKey {
  uintptr_t process_group;
  torch_abi::KeySet keys;
  int64_t peer;
  uint8_t op;
  torch_abi::Device device;

  auto fields() const { return std::tie(process_group, keys, peer, op, device.type, device.index); }
  bool operator<(const RouteKey& other) const { return fields() < other.fields(); }
};

struct Route {
  uint32_t group;
  int32_t peer;
  bool on_device;
};

// One for each dump. Never destroyed: a call may be under way when the recording stops.
class Hook {
 public:
  // `open_batches` is torch's dict of the groups that are coalescing. Needs the GIL.
  Hook(CollectiveLog& log, PyObject* open_batches, std::vector<std::string> reduce_op_names);

  // The record to issue, or nothing if the call is for Python. Takes no GIL.
  std::optional<CollectiveRecord> describe(const RouteKey& key, const CallArguments& arguments);

  void learn(const RouteKey& key, const Route& route);
  void forget_group(uintptr_t process_group);
  void forget_all();
  // Python counts the calls now and then, before the rings overwrite what its digests need.
  void count_again_after(uint64_t calls, double seconds);
  bool is_count_due() const;

  CollectiveLog& log;
  // While either holds, Python gets all calls, or all on a device.
  std::atomic<bool> has_listeners{false}, is_capturing{false};
  // The address of the exception that Python has already noted a call for.
  std::atomic<uintptr_t> noted_exception{0};

 private:
  bool is_wanted_by_python() const;
  bool is_plain_launch(torch_abi::Device device) const;
  uint32_t id_of(const CallArguments& arguments, uint64_t hash);

  PyObject* const open_batches_;
  const std::vector<std::string> reduce_op_names_;
  int (*const backward_pass_)();
  std::atomic<RecordId> due_call_{0}, due_text_{0};
  std::atomic<int64_t> due_ns_{0};

  std::mutex mutex_;
  std::map<RouteKey, Route> routes_;
  std::unordered_map<uint64_t, uint32_t> call_ids_;
};

}  // namespace rankscope::collectives
