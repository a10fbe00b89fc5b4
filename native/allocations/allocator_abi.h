// Our mirror of c10's Allocator. tests/memory/allocator_abi_check.cpp asserts it against torch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace rankscope::torch_abi {

using Deleter = void (*)(void*);

struct DataPtr {
  void* data;
  std::unique_ptr<void, Deleter> context;
  int8_t device_type;
  int8_t device_index;
};

// The order of these functions is that of torch's virtual table.
struct Allocator {
  virtual ~Allocator() = default;
  virtual DataPtr allocate(size_t bytes) = 0;
  virtual bool is_simple_data_ptr(const DataPtr& pointer) const = 0;
  virtual Deleter raw_deleter() const = 0;
  virtual void copy_data(void* to, const void* from, size_t bytes) const = 0;
};

inline constexpr char kGetCpuAllocator[] = "_ZN3c1015GetCPUAllocatorEv";
inline constexpr char kSetCpuAllocator[] = "_ZN3c1015SetCPUAllocatorEPNS_9AllocatorEh";

}  // namespace rankscope::torch_abi
