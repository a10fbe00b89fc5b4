// Two ways to read the interpreter's memory. `view` gives the bytes at an address, or null.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace rankscope {

// For frames that cannot change under us: the caller's own, or any thread's while we hold the GIL.
struct DirectMemory {
  static const char* view(uintptr_t address, size_t, char*) {
    return reinterpret_cast<const char*>(address);
  }
};

// Through the kernel, where a stale pointer is an error and not a crash. Async-signal-safe.
struct GuardedMemory {
  // False if the sandbox allows no such read. Call it once in each process before `view`.
  static bool prepare();
  static const char* view(uintptr_t address, size_t bytes, char* buffer);
};

template <class T>
T field_at(const char* object, size_t offset) {
  T value;
  std::memcpy(&value, object + offset, sizeof value);
  return value;
}

// 0 if it cannot be read.
template <class Memory>
uintptr_t read_pointer(uintptr_t address) {
  char buffer[sizeof(uintptr_t)];
  const char* bytes = Memory::view(address, sizeof buffer, buffer);
  return bytes ? field_at<uintptr_t>(bytes, 0) : 0;
}

}  // namespace rankscope
