// From a 64-bit hash to a small id. It takes no lock, so a signal handler may use it.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <new>
#include <optional>

#include "recorder/atomics.h"

namespace rankscope {

inline uint64_t mix(uint64_t hash, uint64_t value) {
  const __uint128_t product =
      static_cast<__uint128_t>(hash ^ value ^ 0x2d358dccaa6c78a5) * 0x9e3779b97f4a7c15;
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

class IdCache {
 public:
  static constexpr int kIdBits = 23;

  // `slots` is a power of two. They are never freed: other threads may be reading at exit.
  explicit IdCache(size_t slots)
      : slots_(static_cast<uint64_t*>(
            mmap(nullptr, slots * 8, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))),
        mask_(slots - 1) {
    if (slots_ == MAP_FAILED) throw std::bad_alloc();
  }

  // Forgets all entries, and gives their memory back.
  void release() {
    madvise(slots_, (mask_ + 1) * 8, MADV_DONTNEED);
    for (uint64_t& entry : recent_) store_relaxed(entry, 0);
  }

  std::optional<uint32_t> find(uint64_t hash) const {
    uint64_t& recent = recent_[hash % kRecent];
    uint64_t entry = __atomic_load_n(&recent, __ATOMIC_ACQUIRE);
    if ((entry & ~kIdMask) == tag(hash)) return entry & kIdMask;
    for (uint64_t probe = 0; probe < kMostProbes; ++probe) {
      entry = __atomic_load_n(&slots_[(hash + probe) & mask_], __ATOMIC_ACQUIRE);
      if (!entry) break;
      if ((entry & ~kIdMask) != tag(hash)) continue;
      __atomic_store_n(&recent, entry, __ATOMIC_RELEASE);
      return entry & kIdMask;
    }
    return std::nullopt;
  }

  // A crowded table forgets the entry, which only costs a duplicate in the dump.
  void insert(uint64_t hash, uint32_t id) {
    for (uint64_t probe = 0; probe < kMostProbes; ++probe) {
      uint64_t entry = 0;
      if (__atomic_compare_exchange_n(&slots_[(hash + probe) & mask_], &entry, tag(hash) | id,
                                      false, __ATOMIC_RELEASE, __ATOMIC_RELAXED) ||
          (entry & ~kIdMask) == tag(hash)) {
        return;
      }
    }
  }

 private:
  static constexpr uint64_t kMostProbes = 64, kRecent = 1024;
  static constexpr uint64_t kIdMask = (uint64_t{1} << kIdBits) - 1;

  // The top bit keeps a used slot from looking empty.
  static uint64_t tag(uint64_t hash) { return (hash | uint64_t{1} << 63) & ~kIdMask; }

  uint64_t* const slots_;
  const uint64_t mask_;
  // In the large table each entry has a page to itself, so nearly every look-up would miss the TLB.
  mutable uint64_t recent_[kRecent] = {};
};

}  // namespace rankscope
