// From the address of a live block to one word about it, with no lock and no allocation.
//
// An address has one bucket, a cache line, in each of a few levels of growing size, and takes the
// first free entry. A job with few tensors thus touches only the first level's pages, and an erased
// entry needs no tombstone.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <new>

#include "recorder/atomics.h"

namespace rankscope {

class BlockTable {
 public:
  // Never unmapped: tensors are freed until the process is gone.
  BlockTable() {
    void* pages = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) throw std::bad_alloc();
    madvise(pages, kBytes, MADV_NOHUGEPAGE);
    entries_ = static_cast<Entry*>(pages);
  }

  // False if there is no room. `value` is not 0.
  bool insert(const void* block, uint64_t value) {
    const auto address = reinterpret_cast<uintptr_t>(block);
    Entry* entry = search(address, [&](Entry& candidate) {
      uintptr_t empty = 0;
      return !load_relaxed(candidate.address) &&
             __atomic_compare_exchange_n(&candidate.address, &empty, address, false,
                                         __ATOMIC_ACQUIRE, __ATOMIC_RELAXED);
    });
    if (entry) store_relaxed(entry->value, value);
    return entry;
  }

  // 0 for an unknown block.
  uint64_t find(const void* block) const {
    const Entry* entry = entry_of(block);
    return entry ? load_relaxed(entry->value) : 0;
  }

  uint64_t erase(const void* block) {
    Entry* entry = entry_of(block);
    if (!entry) return 0;
    const uint64_t value = load_relaxed(entry->value);
    store_release(entry->address, 0);
    return value;
  }

 private:
  struct Entry {
    uintptr_t address;
    uint64_t value;
  };

  static constexpr int kBucketEntries = 4;
  static constexpr int kLevelBits[] = {10, 13, 16, 19};
  static constexpr size_t kBytes =
      sizeof(Entry) * kBucketEntries * ((1 << 10) + (1 << 13) + (1 << 16) + (1 << 19));

  Entry* entry_of(const void* block) const {
    const auto address = reinterpret_cast<uintptr_t>(block);
    if (!address) return nullptr;
    return search(address, [&](Entry& entry) { return load_relaxed(entry.address) == address; });
  }

  template <class Accept>
  Entry* search(uintptr_t address, Accept&& accept) const {
    const uint64_t hash = (address >> 6) * 0x9e3779b97f4a7c15;
    Entry* level = entries_;
    for (const int bits : kLevelBits) {
      Entry* bucket = level + (hash >> (64 - bits)) * kBucketEntries;
      for (Entry* entry = bucket; entry < bucket + kBucketEntries; ++entry) {
        if (accept(*entry)) return entry;
      }
      level += kBucketEntries << bits;
    }
    return nullptr;
  }

  Entry* entries_;
};

}  // namespace rankscope
