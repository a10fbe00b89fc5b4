// From the address of a live block to what is known about it, with no lock and no allocation.
//
// An address has one bucket, a cache line, in each of a few levels of growing size, and takes the
// first free entry. A job with few tensors thus touches only the first level's pages, and an erased
// entry needs no tombstone.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <new>
#include <optional>

#include "recorder/atomics.h"

namespace rankscope {

struct Block {
  static constexpr int kSiteBits = 20;

  uint64_t bytes;
  uint32_t site;
  uint32_t peaks_before;  // how many peaks had been reached when it was allocated
};

class BlockTable {
 public:
  // Never unmapped: tensors are freed until the process is gone.
  BlockTable() {
    void* pages = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) throw std::bad_alloc();
    madvise(pages, kBytes, MADV_NOHUGEPAGE);
    buckets_ = static_cast<Bucket*>(pages);
  }

  // False if there is no room.
  bool insert(const void* pointer, const Block& block) {
    if (block.bytes >> (64 - Block::kSiteBits)) return false;
    const auto address = reinterpret_cast<uintptr_t>(pointer);
    const auto [bucket, index] = search(address, [&](uintptr_t& candidate) {
      uintptr_t empty = 0;
      return !load_relaxed(candidate) &&
             __atomic_compare_exchange_n(&candidate, &empty, address, false, __ATOMIC_ACQUIRE,
                                         __ATOMIC_RELAXED);
    });
    if (!bucket) return false;
    store_relaxed(bucket->bytes_and_site[index], block.bytes << Block::kSiteBits | block.site);
    store_relaxed(bucket->peaks_before[index], block.peaks_before);
    return true;
  }

  std::optional<Block> find(const void* pointer) const { return read(entry_of(pointer)); }

  std::optional<Block> erase(const void* pointer) {
    const Entry entry = entry_of(pointer);
    const std::optional<Block> block = read(entry);
    if (block) store_release(entry.bucket->addresses[entry.index], 0);
    return block;
  }

 private:
  static constexpr int kBucketEntries = 3;

  struct alignas(64) Bucket {
    uintptr_t addresses[kBucketEntries];
    uint64_t bytes_and_site[kBucketEntries];
    uint32_t peaks_before[kBucketEntries];
  };

  struct Entry {
    Bucket* bucket;  // null if there is none
    int index;
  };

  static constexpr int kLevelBits[] = {9, 12, 16, 20};
  static constexpr size_t kBytes = sizeof(Bucket) * ((1 << 9) + (1 << 12) + (1 << 16) + (1 << 20));

  static std::optional<Block> read(Entry entry) {
    if (!entry.bucket) return std::nullopt;
    const uint64_t word = load_relaxed(entry.bucket->bytes_and_site[entry.index]);
    const auto site = static_cast<uint32_t>(word & ((1 << Block::kSiteBits) - 1));
    return Block{word >> Block::kSiteBits, site,
                 load_relaxed(entry.bucket->peaks_before[entry.index])};
  }

  Entry entry_of(const void* pointer) const {
    const auto address = reinterpret_cast<uintptr_t>(pointer);
    if (!address) return {};
    return search(address,
                  [&](uintptr_t& candidate) { return load_relaxed(candidate) == address; });
  }

  template <class Accept>
  Entry search(uintptr_t address, Accept&& accept) const {
    const uint64_t hash = (address >> 6) * 0x9e3779b97f4a7c15;
    Bucket* level = buckets_;
    for (const int bits : kLevelBits) {
      Bucket* bucket = level + (hash >> (64 - bits));
      for (int index = 0; index < kBucketEntries; ++index) {
        if (accept(bucket->addresses[index])) return {bucket, index};
      }
      level += size_t{1} << bits;
    }
    return {};
  }

  Bucket* buckets_;
};

}  // namespace rankscope
