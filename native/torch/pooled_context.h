// torch deletes the context that a start callback returns. These come from a fixed pool, so that a
// callback never allocates, and they may be deleted on any thread.
#pragma once

#include <atomic>

#include "torch/abi.h"

namespace rankscope {

// `new` gives null when too many are open at once; the caller then records no end.
template <class Derived>
struct PooledContext : torch_abi::ObserverContext {
  static void* operator new(size_t) noexcept {
    static_assert(sizeof(Derived) <= sizeof(Slot::storage));
    static std::atomic<size_t> threads{0};
    // Threads start far apart, so each mostly reuses its own few cache lines.
    thread_local const size_t first = threads++ * 61;
    for (size_t probe = 0; probe < kSlots; ++probe) {
      Slot& slot = slots[(first + probe) % kSlots];
      if (!slot.taken.load(std::memory_order_relaxed) &&
          !slot.taken.exchange(true, std::memory_order_acquire)) {
        return slot.storage;
      }
    }
    return nullptr;
  }

  static void operator delete(void* storage) noexcept {
    static_cast<Slot*>(storage)->taken.store(false, std::memory_order_release);
  }

 private:
  struct alignas(64) Slot {
    char storage[56];
    std::atomic<bool> taken;
  };

  static constexpr size_t kSlots = 4096;
  static inline Slot slots[kSlots];
};

}  // namespace rankscope
