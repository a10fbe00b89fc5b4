// Searches a text for many words at once, in a time that does not depend on their number.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace rankscope {

class WordFinder {
 public:
  static constexpr size_t kShortestWord = 4;

  explicit WordFinder(std::vector<std::string> words) : words_(std::move(words)) {
    for (size_t index = 0; index < words_.size(); ++index) {
      const std::string& word = words_[index];
      if (word.size() < kShortestWord) throw std::invalid_argument("too short a word: " + word);
      uint32_t window = 0;
      for (size_t at = 0; at < kShortestWord; ++at) window = shifted(window, word[at]);
      is_start_[slot(window)] = true;
      starts_.emplace_back(window, index);
    }
    std::sort(starts_.begin(), starts_.end());
  }

  // Calls `visit(position, word's index)` in the order of the text, until it returns false.
  // `Char` is one of the three widths in which Python stores a string. The words are ASCII.
  template <typename Char, typename Visit>
  void search(const Char* text, size_t from, size_t size, Visit visit) const {
    uint32_t window = 0;
    for (size_t at = from; at < size; ++at) {
      window = shifted(window, text[at]);
      if (!is_start_[slot(window)] || at + 1 < from + kShortestWord) continue;
      const size_t start = at + 1 - kShortestWord;
      auto candidate = std::lower_bound(starts_.begin(), starts_.end(), Start{window, 0});
      for (; candidate != starts_.end() && candidate->first == window; ++candidate) {
        const std::string& word = words_[candidate->second];
        if (word.size() > size - start) continue;
        const auto same = [](char wanted, Char given) { return Char(wanted) == given; };
        if (!std::equal(word.begin(), word.end(), text + start, same)) continue;
        if (!visit(start, candidate->second)) return;
      }
    }
  }

 private:
  using Start = std::pair<uint32_t, size_t>;  // a word's first four characters, and its index
  static constexpr int kSlotBits = 14;

  template <typename Char>
  static uint32_t shifted(uint32_t window, Char next) {
    return window << 8 | static_cast<uint8_t>(next);
  }
  static size_t slot(uint32_t window) { return window * 0x9E3779B1u >> (32 - kSlotBits); }

  std::vector<std::string> words_;
  std::vector<Start> starts_;
  bool is_start_[1 << kSlotBits] = {};
};

}  // namespace rankscope
