#include "device/guard.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <stdexcept>
#include <utility>

#include "torch/abi.h"

namespace rankscope::torch_abi {
namespace {

constexpr int kMostSlots = 64;
constexpr int kWordsBeforeSlots = 2;  // the offset to the top, and the type's description

std::atomic<void*>& registered_guard(int8_t type) {
  return static_cast<std::atomic<void*>*>(
      symbol("_ZN3c104impl26device_guard_impl_registryE"))[type];
}

void* guard_of(int8_t type) {
  void* guard = registered_guard(type).load();
  if (!guard) throw std::runtime_error("this device has no events");
  return guard;
}

std::atomic<void**>& vtable_of(void* object) { return *static_cast<std::atomic<void**>*>(object); }

// Two registers, which is as much as any of the probed methods returns.
struct Answer {
  int64_t first;
  int64_t second;
};

int64_t probe_answer = 0;
std::vector<int> probed_slots;

template <int kSlot>
Answer probed_method() {
  probed_slots.push_back(kSlot);
  return {probe_answer, 0};
}

template <int... kSlots>
void* make_probe(std::integer_sequence<int, kSlots...>) {
  static Answer (*methods[])() = {&probed_method<kSlots>...};
  static void* object = methods;
  return &object;
}

using Record = void(void*, Event*, const Stream&, int8_t, int);

// One guard's methods, with `record` passing through us. torch keeps pointers to the guard, so
// this is never taken back.
struct NoticingVtable {
  void* guard = nullptr;
  void** original = nullptr;
  Record* record = nullptr;
  std::array<void*, kWordsBeforeSlots + kMostSlots> words{};
} noticing;

thread_local std::optional<int64_t> noticed_stream;

void record_and_notice(void* guard, Event* event, const Stream& stream, int8_t index, int flag) {
  noticed_stream = stream.id;
  noticing.record(guard, event, stream, index, flag);
}

void** original_methods(void* guard) {
  return guard == noticing.guard ? noticing.original : vtable_of(guard).load();
}

// Null without CUDA.
template <class Function>
Function* cuda_driver_function(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return reinterpret_cast<Function*>(driver ? dlsym(driver, name) : nullptr);
}

// By default, a query on any thread spoils a capture that C++ code began without our knowing.
void exempt_thread_from_cuda_captures() {
  int relaxed_mode = 2;
  if (auto* exchange = cuda_driver_function<int(int*)>("cuThreadExchangeStreamCaptureMode")) {
    exchange(&relaxed_mode);
  }
}

}  // namespace

std::optional<bool> cuda_is_capturing() {
  static auto* const is_capturing = cuda_driver_function<int(void*, int*)>("cuStreamIsCapturing");
  static auto* const current_stream = [] {
    void* torch = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* found = torch ? dlsym(torch, "aoti_torch_get_current_cuda_stream") : nullptr;
    return reinterpret_cast<int32_t (*)(int32_t device, void** stream)>(found);
  }();
  constexpr int32_t kCurrentDevice = -1;
  void* stream = nullptr;
  int status = 0;
  if (!is_capturing || !current_stream || current_stream(kCurrentDevice, &stream) ||
      is_capturing(stream, &status)) {
    return std::nullopt;
  }
  return status != 0;
}

GuardProbe::GuardProbe(int8_t unused_type) : type_(unused_type) {
  void* none = nullptr;
  void* probe = make_probe(std::make_integer_sequence<int, kMostSlots>());
  if (!registered_guard(type_).compare_exchange_strong(none, probe)) {
    throw std::runtime_error("the device type for probing is in use");
  }
}

void GuardProbe::remove() { registered_guard(type_).store(nullptr); }

void GuardProbe::answer(int64_t value) {
  probe_answer = value;
  probed_slots.clear();
}

std::vector<int> GuardProbe::slots_called() const { return probed_slots; }

DeviceGuard::DeviceGuard(Device device, const GuardSlots& slots)
    : device_(device),
      slots_(slots),
      guard_(guard_of(device.type)),
      methods_(original_methods(guard_)) {}

void DeviceGuard::enter_thread() const {
  exempt_thread_from_cuda_captures();
  call<void>(GuardSlots::kSetDevice, device_);
}

Stream DeviceGuard::current_stream() const { return call<Stream>(slots_.get_stream, device_); }

void DeviceGuard::record(Event& event, int64_t stream) const {
  const Stream target{device_, stream};
  // CUDA's `record` sets the thread's device back in a way that makes a context there.
  const Device current = call<Device>(GuardSlots::kExchangeDevice, device_);
  try {
    call<void>(slots_.record, &event, &target, device_.index, kEventWithTiming);
  } catch (...) {
    call<void>(GuardSlots::kUncheckedSetDevice, current);
    throw;
  }
  call<void>(GuardSlots::kUncheckedSetDevice, current);
}

bool DeviceGuard::is_reached(Event event) const { return call<bool>(slots_.query_event, event); }

bool DeviceGuard::is_idle(int64_t stream) const {
  const Stream target{device_, stream};
  return call<bool>(slots_.query_stream, &target);
}

bool DeviceGuard::may_use_default_stream() const {
  constexpr int kWouldJoinACapture = 906;
  auto* is_capturing = cuda_driver_function<int(void*, int*)>("cuStreamIsCapturing");
  int status = 0;
  return !is_capturing || is_capturing(nullptr, &status) != kWouldJoinACapture;
}

int64_t DeviceGuard::nanoseconds_between(Event first, Event second) const {
  return call<double>(slots_.elapsed_time, first, second, device_.index) * 1e6;
}

void DeviceGuard::start_noticing_streams() const {
  if (noticing.guard) return;
  noticing.guard = guard_;
  noticing.original = vtable_of(guard_).load();
  noticing.record = reinterpret_cast<Record*>(noticing.original[slots_.record]);
  // Past the table's end this copies other relocated data of its library, which nobody calls.
  std::copy_n(noticing.original - kWordsBeforeSlots, noticing.words.size(), noticing.words.begin());
  void** methods = noticing.words.data() + kWordsBeforeSlots;
  methods[slots_.record] = reinterpret_cast<void*>(&record_and_notice);
  vtable_of(guard_).store(methods);
}

std::optional<int64_t> DeviceGuard::take_noticed_stream() {
  return std::exchange(noticed_stream, std::nullopt);
}

}  // namespace rankscope::torch_abi
