// One field of an array of records.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace rankscope::rings {

// Records are packed, so a value may lie at any address.
struct Column {
  char* data;
  size_t size;
  ptrdiff_t stride;
  size_t value_bytes;

  template <typename T>
  T get(size_t row) const {
    T value;
    std::memcpy(&value, data + static_cast<ptrdiff_t>(row) * stride, sizeof value);
    return value;
  }

  // Of a column of any width. Values of one or two bytes have no sign.
  int64_t integer(size_t row) const {
    switch (value_bytes) {
      case 1:
        return get<uint8_t>(row);
      case 2:
        return get<uint16_t>(row);
      case 4:
        return get<int32_t>(row);
      default:
        return get<int64_t>(row);
    }
  }

  template <typename T>
  void set(size_t row, T value) const {
    std::memcpy(data + static_cast<ptrdiff_t>(row) * stride, &value, sizeof value);
  }
};

}  // namespace rankscope::rings
