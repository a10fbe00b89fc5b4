// Names and line numbers of code objects, read without calling into the interpreter.
#pragma once

#include <Python.h>

#include <algorithm>
#include <string_view>

#include "python/memory.h"
#include "text/utf8.h"

namespace rankscope {

inline constexpr size_t kLongestName = 400;  // characters; a longer path keeps its end

struct NameBuffer {
  char raw[kLongestName * 4];
  char utf8[kLongestName * 4];
};

template <class Memory>
std::string_view read_name(uintptr_t address, NameBuffer& buffer) {
  const char* bytes = Memory::view(address, sizeof(PyASCIIObject), buffer.raw);
  if (!bytes) return {};
  const auto string = field_at<PyASCIIObject>(bytes, 0);
  const size_t width = string.state.kind;
  if (!string.state.compact || string.length <= 0 || (width != 1 && width != 2 && width != 4)) {
    return {};
  }
  const size_t length = std::min<size_t>(string.length, kLongestName);
  address += string.state.ascii ? sizeof(PyASCIIObject) : sizeof(PyCompactUnicodeObject);
  bytes = Memory::view(address + (string.length - length) * width, length * width, buffer.raw);
  if (!bytes) return {};
  char* end = buffer.utf8;
  for (size_t index = 0; index < length; ++index) {
    uint32_t point = 0;
    std::memcpy(&point, bytes + index * width, width);
    end = append_utf8(end, point);
  }
  return {buffer.utf8, static_cast<size_t>(end - buffer.utf8)};
}

// Streams a bytes object, since a line table can be far larger than a signal handler's stack.
template <class Memory>
class ByteStream {
 public:
  explicit ByteStream(uintptr_t object)
      : address_(object + offsetof(PyBytesObject, ob_sval)),
        left_(std::min<size_t>(read_pointer<Memory>(object + offsetof(PyVarObject, ob_size)),
                               size_t{1} << 22)) {}

  // -1 at the end.
  int next() {
    if (at_ == filled_) {
      filled_ = std::min(left_, sizeof buffer_);
      at_ = 0;
      window_ = filled_ ? Memory::view(address_, filled_, buffer_) : nullptr;
      address_ += filled_;
      left_ -= filled_;
    }
    return window_ ? static_cast<unsigned char>(window_[at_++]) : -1;
  }

  int next_signed_varint() {
    uint32_t value = 0;
    for (int shift = 0, byte = 0x40; byte >= 0 && byte & 0x40 && shift < 30; shift += 6) {
      byte = next();
      value |= (byte & 0x3f) << shift;
    }
    return value & 1 ? -static_cast<int>(value >> 1) : static_cast<int>(value >> 1);
  }

 private:
  uintptr_t address_;
  size_t left_, at_ = 0, filled_ = 0;
  const char* window_ = nullptr;
  char buffer_[512];
};

// `instruction` counts code units of two bytes.
template <class Memory>
int line_of(uintptr_t line_table, int first_line, int instruction) {
  ByteStream<Memory> table(line_table);
  unsigned line = first_line;  // unsigned, so that a torn table cannot overflow it
  int covered = 0;
#if PY_MINOR_VERSION == 10
  // Pairs of a length in bytes and a change of line, in which -128 stands for "no line".
  for (int length; covered <= 2 * instruction && (length = table.next()) >= 0; covered += length) {
    if (const auto change = static_cast<int8_t>(table.next()); change != -128) line += change;
  }
#else
  // Only an entry's first byte has the top bit set. It holds the entry's form and length.
  for (int byte; covered <= instruction && (byte = table.next()) >= 0;) {
    if (!(byte & 0x80)) continue;
    const int form = byte >> 3 & 15;
    if (form == 13 || form == 14) line += table.next_signed_varint();
    if (form == 11 || form == 12) line += form - 10;
    covered += (byte & 7) + 1;
  }
#endif
  return static_cast<int>(line);
}

}  // namespace rankscope
