// Guarded reads for the sampler, which would otherwise make two system calls for each frame.
#pragma once

#include <algorithm>
#include <array>

#include "python/frame_walk.h"

namespace rankscope {

// Only for one thread at a time.
class CachedMemory {
 public:
  // Frames change all the time, so each walk reads them anew.
  static void begin_walk() { window_.start = window_.end = 0; }
  // A freed code object's address gets reused, so call this often.
  static void forget_code() { code_addresses_.fill(0); }

  static const char* view(uintptr_t address, size_t bytes, char* buffer) {
    if (bytes == kCodeBytes) return view_code(address);
    if (bytes == kFrameLayout.frame_bytes) return view_frame(address, bytes, buffer);
    return GuardedMemory::view(address, bytes, buffer);
  }

 private:
  static constexpr size_t kPageBytes = 4096, kCodeSlots = 256;

  struct Window {
    uintptr_t start, end;
    char bytes[kPageBytes + 128];
  };

  // Callers' frames mostly lie just below. The rest of a page is readable if any of it is.
  static const char* view_frame(uintptr_t address, size_t bytes, char* buffer) {
    if (address < window_.start || address >= window_.end || bytes > window_.end - address) {
      const uintptr_t start = address & ~(kPageBytes - 1);
      begin_walk();
      if (!GuardedMemory::view(start, address - start + bytes, window_.bytes)) return nullptr;
      window_.start = start;
      window_.end = address + bytes;
    }
    return std::copy_n(window_.bytes + (address - window_.start), bytes, buffer) - bytes;
  }

  static const char* view_code(uintptr_t address) {
    const size_t slot = mix(0, address) % kCodeSlots;
    if (address && code_addresses_[slot] == address) return code_[slot];
    const char* code = GuardedMemory::view(address, kCodeBytes, code_[slot]);
    const bool is_code =
        code && code_pointer(code, offsetof(PyObject, ob_type)) == code_type_in<GuardedMemory>();
    code_addresses_[slot] = is_code ? address : 0;
    return code;
  }

  static inline Window window_;
  static inline std::array<uintptr_t, kCodeSlots> code_addresses_;
  static inline char code_[kCodeSlots][kCodeBytes];
};

}  // namespace rankscope
