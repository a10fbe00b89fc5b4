// Calls our mirror of c10's Allocator through torch's declaration. Exit status 0 means they agree.
#include <c10/core/CPUAllocator.h>
#include <dlfcn.h>

#include "allocations/allocator_abi.h"

namespace mirror = rankscope::torch_abi;

static_assert(sizeof(mirror::DataPtr) == sizeof(c10::DataPtr));
static_assert(sizeof(mirror::Allocator) == sizeof(c10::Allocator));
static_assert(std::is_same_v<mirror::Deleter, c10::DeleterFnPtr>);

char data, context;
void do_nothing(void*) {}

struct Probe : mirror::Allocator {
  mirror::DataPtr allocate(size_t bytes) override {
    return {&data, {&context, &do_nothing}, 1, static_cast<int8_t>(bytes)};
  }
  bool is_simple_data_ptr(const mirror::DataPtr& block) const override {
    return block.data == &data;
  }
  mirror::Deleter raw_deleter() const override { return &do_nothing; }
  void copy_data(void* to, const void*, size_t bytes) const override {
    *static_cast<char*>(to) = bytes;
  }
};

int main() {
  Probe probe;
  c10::Allocator* volatile allocator = reinterpret_cast<c10::Allocator*>(&probe);
  const c10::DataPtr block = allocator->allocate(3);
  allocator->copy_data(&data, &context, 7);
  const bool agree[] = {
      block.get() == &data,
      block.get_context() == &context,
      block.get_deleter() == &do_nothing,
      block.device() == c10::Device(c10::kCUDA, 3),
      allocator->is_simple_data_ptr(block),
      allocator->raw_deleter() == &do_nothing,
      data == 7,
      dlsym(RTLD_DEFAULT, mirror::kGetCpuAllocator) ==
          reinterpret_cast<void*>(&c10::GetCPUAllocator),
      dlsym(RTLD_DEFAULT, mirror::kSetCpuAllocator) ==
          reinterpret_cast<void*>(&c10::SetCPUAllocator),
  };
  for (size_t index = 0; index < std::size(agree); ++index) {
    if (!agree[index]) return index + 1;
  }
}
