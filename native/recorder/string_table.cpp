#include "recorder/string_table.h"

namespace rankscope {
namespace {

uint64_t hash_text(std::string_view text) {
  uint64_t hash = mix(0, text.size());
  size_t at = 0;
  for (uint64_t word; at + 8 <= text.size(); at += 8) {
    std::memcpy(&word, text.data() + at, 8);
    hash = mix(hash, word);
  }
  uint64_t tail = 0;
  if (at) {
    std::memcpy(&tail, text.data() + text.size() - 8, 8);  // overlaps, which spares a loop
  } else {
    for (const unsigned char letter : text) tail = tail << 8 | letter;
  }
  return mix(hash, tail);
}

}  // namespace

StringTable::StringTable(DumpFile& file)
    : section_(file.add_bytes("strings", size_t{2} << 20)),
      data_(file.data_of(section_)),
      ids_(section_.bytes / 16) {
  section_.head = 1;  // id 0 is the empty string
}

// An entry is a 4-byte length and the text, padded to whole words. Its id is its first word.
// Nothing can refer to an entry before it is whole, so it needs no commit word.
StringId StringTable::intern(std::string_view text, uint64_t usable_bytes) {
  if (text.empty()) return 0;
  text = text.substr(0, kLongest);
  const uint64_t hash = hash_text(text);
  if (const auto known = ids_.find(hash)) return *known;
  const uint32_t length = text.size();
  const uint64_t words = (sizeof length + length + 7) / 8;
  uint64_t id = load_relaxed(section_.head);
  do {
    if ((id + words) * 8 > usable_bytes) {
      add_relaxed(section_.lost, 1);
      return 0;
    }
  } while (!__atomic_compare_exchange_n(&section_.head, &id, id + words, true, __ATOMIC_RELAXED,
                                        __ATOMIC_RELAXED));
  std::memcpy(data_ + id * 8, &length, sizeof length);
  std::memcpy(data_ + id * 8 + sizeof length, text.data(), length);
  ids_.insert(hash, id);
  return id;
}

}  // namespace rankscope
