// Numbers distinct keys in the order in which they first appear.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <vector>

namespace rankscope::rings {

template <size_t kWords>
class Numbering {
 public:
  using Key = std::array<uint64_t, kWords>;

  uint32_t number(const Key& key) {
    const size_t slot = slot_of(key);
    return slots_[slot] ? slots_[slot] - 1 : add(key, slot);
  }

  const std::vector<Key>& keys() const { return keys_; }

 private:
  static constexpr uint64_t kFactors[] = {0x9e3779b97f4a7c15, 0xc2b2ae3d27d4eb4f,
                                          0xbf58476d1ce4e5b9, 0x94d049bb133111eb};
  static_assert(kWords <= std::size(kFactors));
  static constexpr size_t kSlotsPerKey = 4;

  size_t slot_of(const Key& key) const {
    uint64_t hash = 0;
    for (size_t word = 0; word < kWords; ++word) hash += key[word] * kFactors[word];
    size_t slot = hash >> (64 - bits_);
    while (slots_[slot] && differ(keys_[slots_[slot] - 1], key)) {
      slot = (slot + 1) & (slots_.size() - 1);
    }
    return slot;
  }

  // The array's own comparison calls memcmp, which takes longer than all the rest.
  static bool differ(const Key& first, const Key& second) {
    for (size_t word = 0; word < kWords; ++word) {
      if (first[word] != second[word]) return true;
    }
    return false;
  }

  [[gnu::noinline]] uint32_t add(Key key, size_t slot) {
    keys_.push_back(key);
    slots_[slot] = static_cast<uint32_t>(keys_.size());
    if (keys_.size() * kSlotsPerKey > slots_.size()) {
      slots_.assign(size_t{1} << ++bits_, 0);
      for (uint32_t index = 0; index < keys_.size(); ++index) {
        slots_[slot_of(keys_[index])] = index + 1;
      }
    }
    return static_cast<uint32_t>(keys_.size() - 1);
  }

  int bits_ = 9;
  std::vector<uint32_t> slots_ = std::vector<uint32_t>(size_t{1} << bits_);  // 0, or number + 1
  std::vector<Key> keys_;
};

}  // namespace rankscope::rings
