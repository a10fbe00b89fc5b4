// A set that Python changes and that operators on any thread look into. It is mostly empty.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <unordered_set>

namespace rankscope::values {

class KeySet {
 public:
  bool contains(uint64_t key) {
    if (is_empty_.load(std::memory_order_relaxed)) return false;
    const std::lock_guard lock(mutex_);
    return keys_.count(key);
  }

  void set(uint64_t key, bool is_member) {
    const std::lock_guard lock(mutex_);
    is_member ? void(keys_.insert(key)) : void(keys_.erase(key));
    is_empty_ = keys_.empty();
  }

  void clear() {
    const std::lock_guard lock(mutex_);
    keys_.clear();
    is_empty_ = true;
  }

 private:
  std::mutex mutex_;
  std::unordered_set<uint64_t> keys_;
  std::atomic<bool> is_empty_{true};
};

}  // namespace rankscope::values
