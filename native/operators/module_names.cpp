#include "operators/module_names.h"

namespace rankscope {
namespace {

// From a module's address to its name. Written under the GIL, and read without it.
class NameCache {
 public:
  std::optional<StringId> find(uintptr_t module) {
    const uint64_t hash = mix(4, module);
    for (size_t way = 0; way < kWays; ++way) {
      const uint64_t entry = load_relaxed(slot(hash, way));
      if ((entry & ~kIdMask) == tag(hash)) return entry & kIdMask;
    }
    return std::nullopt;
  }

  void insert(uintptr_t module, StringId name) {
    erase(module);
    const uint64_t hash = mix(4, module);
    size_t way = 0;
    while (way + 1 < kWays && slot(hash, way)) ++way;
    store_relaxed(slot(hash, way), tag(hash) | name);
  }

  void erase(uintptr_t module) {
    const uint64_t hash = mix(4, module);
    for (size_t way = 0; way < kWays; ++way) {
      if ((slot(hash, way) & ~kIdMask) == tag(hash)) store_relaxed(slot(hash, way), 0);
    }
  }

  void clear() {
    for (uint64_t& entry : slots_) {
      if (entry) store_relaxed(entry, 0);
    }
  }

 private:
  static constexpr size_t kSlots = 1 << 16, kWays = 8;
  static constexpr uint64_t kIdMask = (uint64_t{1} << IdCache::kIdBits) - 1;

  static uint64_t tag(uint64_t hash) { return (hash | uint64_t{1} << 63) & ~kIdMask; }
  uint64_t& slot(uint64_t hash, size_t way) { return slots_[(hash + way) % kSlots]; }

  uint64_t slots_[kSlots];
};

// In place of a name: the module is shared, and has a name for each of its callers.
constexpr StringId kByCaller = (StringId{1} << IdCache::kIdBits) - 1;

NameCache names;
// Part of the keys of those names, so that forgetting a shared module forgets them too.
std::atomic<uint32_t> shared_generation{0};
std::atomic<PyObject*> module_call{nullptr};
PyObject* namer = nullptr;

int raise_in_job(void* exception) {
  auto* error = static_cast<PyObject*>(exception);
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error)), error);
  Py_DECREF(error);
  return -1;
}

// The namer contains its own errors. What is left, such as a Ctrl-C, is meant for the job.
void hand_error_to_job() {
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  if (Py_AddPendingCall(&raise_in_job, error) != 0) Py_DECREF(error);
}

[[gnu::noinline]] StringId ask_for_name(PyObject* module, uintptr_t key_if_shared) {
  thread_local bool asking = false;  // a finalizer may call a module while the namer runs
  if (asking) return 0;
  asking = true;
  const PyGILState_STATE gil = PyGILState_Ensure();
  StringId name = 0;
  if (!PyErr_Occurred()) {
    PyObject* held = Py_NewRef(namer);  // another thread may replace it during the call
    if (PyObject* result = PyObject_CallOneArg(held, module)) {
      const long answer = PyLong_Check(result) ? PyLong_AsLong(result) : 0;
      name = std::labs(answer);
      names.insert(reinterpret_cast<uintptr_t>(module), answer < 0 ? kByCaller : name);
      if (answer < 0 && key_if_shared) names.insert(key_if_shared, name);
      Py_DECREF(result);
    } else {
      hand_error_to_job();
    }
    Py_DECREF(held);
  }
  PyGILState_Release(gil);
  asking = false;
  return name;
}

}  // namespace

void set_module_namer(PyObject* call, PyObject* name_of) {
  names.clear();
  Py_XSETREF(namer, Py_NewRef(name_of));
  module_call = Py_NewRef(call);
}

void forget_module(uintptr_t address) {
  if (names.find(address) == kByCaller) ++shared_generation;
  names.erase(address);
}

StringId innermost_module(const char* innermost, bool may_ask) {
  const PyObject* call = module_call.load(std::memory_order_acquire);
  PyObject* module = nullptr;
  const char* module_frame = nullptr;
  search_frames(innermost, [&](const PyObject* code, const char* frame) {
    module_frame = frame;
    return code == call && (module = first_argument(frame));
  });
  if (!module) return 0;
  const auto address = reinterpret_cast<uintptr_t>(module);
  auto known = names.find(address);
  uintptr_t key_if_shared = 0;
  if (known == kByCaller) {
    const auto* outer = field_at<const char*>(module_frame, kFrameLayout.frame_previous);
    const uint64_t caller = innermost_module(outer, may_ask);
    key_if_shared = mix(address, caller << 32 | shared_generation) | 1;  // no address is odd
    known = names.find(key_if_shared);
  }
  if (known) return *known;
  return may_ask ? ask_for_name(module, key_if_shared) : 0;
}

}  // namespace rankscope
