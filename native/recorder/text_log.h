// Texts of any length, cut into the consecutive records of a ring.
#pragma once

#include <algorithm>
#include <string_view>

#include "recorder/ring.h"

namespace rankscope {

struct TextChunk {
  uint32_t length;  // of the whole text
  uint32_t part;
  char bytes[112];
};

// The id of the first chunk names the text.
inline RecordId push_text(Ring& ring, std::string_view text) {
  constexpr size_t kRoom = sizeof(TextChunk::bytes);
  const uint64_t parts = std::max<size_t>(1, (text.size() + kRoom - 1) / kRoom);
  if (parts > ring.capacity() / 4) return ring.drop();
  const RecordId first = ring.claim(parts);
  for (uint32_t part = 0; part < parts; ++part) {
    TextChunk chunk{static_cast<uint32_t>(text.size()), part, {}};
    text.copy(chunk.bytes, kRoom, part * kRoom);
    if (!ring.write(first + part, chunk)) return 0;
  }
  return first;
}

}  // namespace rankscope
