#pragma once

#include <cstdint>

namespace rankscope {

// Writes up to four bytes, and returns their end.
template <class Output>
Output append_utf8(Output out, uint32_t point) {
  // Python holds a byte that is not UTF-8 as one of these lone surrogates.
  if (point < 0x80 || (point >= 0xdc80 && point <= 0xdcff)) {
    *out++ = static_cast<char>(point);
    return out;
  }
  const int trailing = point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
  *out++ = static_cast<char>(0xff80 >> trailing | point >> 6 * trailing);
  for (int shift = 6 * (trailing - 1); shift >= 0; shift -= 6) {
    *out++ = static_cast<char>(0x80 | (point >> shift & 0x3f));
  }
  return out;
}

}  // namespace rankscope
