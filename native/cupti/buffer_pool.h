// The buffers that we lend to CUPTI. Any thread may ask for one, and none ever waits.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace rankscope::cupti {

// Only the buffers that get used take up memory, and the lowest is always reused first.
class BufferPool {
 public:
  static constexpr size_t kBufferBytes = 1 << 20;

  // Refusing would crash some versions of CUPTI. When all are lent, it gets the spare.
  uint8_t* lend() {
    uint64_t lent = lent_.load();
    while (~lent) {
      const int index = __builtin_ctzll(~lent);
      if (lent_.compare_exchange_weak(lent, lent | uint64_t{1} << index)) return buffers_[index];
    }
    return spare_;
  }

  void take_back(const uint8_t* buffer) {
    const uint64_t others = ~(uint64_t{1} << index_of(buffer));
    lent_ &= others;
    awaited_ &= others;
  }

  // A buffer that is lent again later is no longer awaited.
  void await_all_lent() {
    awaited_ = ~uint64_t{0};
    awaited_ &= lent_;
  }
  bool awaits_any() const { return awaited_; }

  bool owns(const uint8_t* buffer) const { return index_of(buffer) < kBuffers; }
  // It may be lent several times at once, so nothing in it can be trusted.
  bool is_spare(const uint8_t* buffer) const { return buffer == spare_; }
  int lent_count() const { return __builtin_popcountll(lent_.load()); }

 private:
  static constexpr size_t kBuffers = 64;

  size_t index_of(const uint8_t* buffer) const {
    return (reinterpret_cast<uintptr_t>(buffer) - reinterpret_cast<uintptr_t>(buffers_)) /
           kBufferBytes;
  }

  std::atomic<uint64_t> lent_{0};
  std::atomic<uint64_t> awaited_{0};
  alignas(8) uint8_t buffers_[kBuffers][kBufferBytes];
  alignas(8) uint8_t spare_[kBufferBytes];
};

}  // namespace rankscope::cupti
