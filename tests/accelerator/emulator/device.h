// Makes the streams a torch device. Operators compute at once on the CPU, and only their time is
// queued.
#pragma once

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/record_function.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include "streams.h"

namespace emulated {

constexpr auto kType = c10::DeviceType::PrivateUse1;
inline const c10::Device kDevice(kType, 0);
using Event = std::shared_ptr<Mark>;

inline c10::Stream stream_of(int number) {
  return c10::Stream(c10::Stream::UNSAFE, kDevice, number);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Index = c10::DeviceIndex;
  static Event& event(void* handle) { return *static_cast<Event*>(handle); }

  c10::DeviceType type() const override { return kType; }
  Device exchangeDevice(Device) const override { return kDevice; }
  Device getDevice() const override { return kDevice; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Index deviceCount() const noexcept override { return 1; }

  c10::Stream getStream(Device) const override { return stream_of(current_stream); }
  c10::Stream getDefaultStream(Device) const override { return stream_of(0); }
  c10::Stream getNewStream(Device, int) const override { return stream_of(new_stream()); }
  c10::Stream getStreamFromGlobalPool(Device, bool) const override {
    static const int pooled = new_stream();
    return stream_of(pooled);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_of(std::exchange(current_stream, stream.id()));
  }
  bool queryStream(const c10::Stream& stream) const override {
    ++event_calls;
    return streams[stream.id()].idle();
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    cudaStreamSynchronize(stream.id());
  }
  void synchronizeDevice(Index) const override {
    for (int stream = 0; stream < kStreams; ++stream) cudaStreamSynchronize(stream);
  }

  void record(void** handle, const c10::Stream& stream, Index, c10::EventFlag) const override {
    raise_if_faulted();
    ++event_calls;
    if (!*handle) *handle = new Event;
    event(*handle) = streams[stream.id()].mark();
  }
  void block(void* handle, const c10::Stream& stream) const override {
    if (handle) streams[stream.id()].wait_for(event(handle));
  }
  bool queryEvent(void* handle) const override {
    raise_if_faulted();
    ++event_calls;
    while (queries_block) nap();
    return !handle || event(handle)->reached;
  }
  void synchronizeEvent(void* handle) const override {
    if (handle) cudaEventSynchronize(*event(handle));
  }
  double elapsedTime(void* first, void* second, Index) const override {
    TORCH_CHECK(queryEvent(first) && queryEvent(second), "CUDA error: device not ready");
    return std::chrono::duration<double, std::milli>(event(second)->time - event(first)->time)
        .count();
  }
  void destroyEvent(void* handle, Index) const noexcept override {
    delete static_cast<Event*>(handle);
  }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* data = c10::alloc_cpu(size);
    return {data, data, c10::free_cpu, kDevice};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};
inline Allocator* const allocator = new Allocator;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    auto data = allocator->allocate(size);
    if (size && storage.nbytes())
      std::memcpy(data.get(), storage.data(), std::min(size, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(size);
  }
};

// While it lives, copies are the emulator's own: they neither wait nor show up as operators.
struct Inside {
  static inline thread_local int depth = 0;
  at::DisableRecordFunctionGuard unrecorded;
  Inside() { ++depth; }
  ~Inside() { --depth; }
};

inline at::Tensor on_cpu(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

inline void launch() {
  if (!Inside::depth) cudaLaunchKernel([] {}, current_stream);
}

inline void drain() {
  if (!Inside::depth) cudaStreamSynchronize(current_stream);
}

#define TENSOR_OPTIONS                                                                       \
  std::optional<at::ScalarType> dtype, std::optional<at::Layout>, std::optional<at::Device>, \
      std::optional<bool>
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

inline at::Tensor empty(at::IntArrayRef size, TENSOR_OPTIONS,
                        std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, allocator, kKeys, c10::dtype_or_default(dtype), format);
}

inline at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, TENSOR_OPTIONS) {
  return at::detail::empty_strided_generic(size, stride, allocator, kKeys,
                                           c10::dtype_or_default(dtype));
}

inline const at::Tensor& resize_(const at::Tensor& self, at::IntArrayRef size,
                                 std::optional<at::MemoryFormat>) {
  if (self.sizes() == size) return self;
  self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  size_t needed = (self.storage_offset() + self.numel()) * self.element_size();
  if (needed > self.storage().nbytes()) Hooks().resizePrivateUse1Bytes(self.storage(), needed);
  return self;
}

inline at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  (from.is_cpu() || to.is_cpu()) && !non_blocking ? drain() : launch();
  Inside inside;
  if (to.numel()) on_cpu(to).copy_(on_cpu(from));
  return to;
}

inline at::Tensor copy_from_and_resize(const at::Tensor& from, const at::Tensor& to) {
  return copy_from(from, resize_(to, from.sizes(), {}), false);
}

inline at::Scalar item(const at::Tensor& self) {
  drain();
  Inside inside;
  return on_cpu(self).item();
}

inline void compute(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  name == "aten::nonzero" || name == "aten::equal" || name == "aten::masked_select" ? drain()
                                                                                    : launch();
  Inside inside;
  at::native::cpu_fallback(op, stack);
}

// Views change only metadata, so the CPU's kernels serve.
inline void view(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(c10::DispatchKey::CPU, *stack);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize_);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_from_and_resize);
  m.impl("_local_scalar_dense", item);
  m.impl("record_stream", [](at::Tensor&, c10::Stream) {});
  for (auto name : {"as_strided", "view", "_reshape_alias", "unfold", "set_.source_Tensor",
                    "set_.source_Storage", "set_.source_Storage_storage_offset"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&view>());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&compute>());
}

}  // namespace emulated
