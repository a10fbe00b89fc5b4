// An operator's arguments and a tensor's shape, as torch lays them out.
//
// tests/native/torch_abi_check.cpp asserts these mirrors against torch's headers.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace rankscope::torch_abi {

// c10::IValue
struct Argument {
  static constexpr uint32_t kTensor = 1;

  uintptr_t payload;
  uint32_t tag;
};

// c10::ArrayRef. In a RecordFunction it follows the sequence number.
struct Arguments {
  const Argument* first;
  size_t count;

  const Argument* begin() const { return first; }
  const Argument* end() const { return first + count; }
};

// std::vector<c10::IValue>, such as the stack of a boxed call
struct ArgumentVector {
  const Argument* first;
  const Argument* last;

  const Argument* begin() const { return first; }
  const Argument* end() const { return last; }
};

// c10::detail::ListImpl
struct List {
  char reference_counted[16];
  ArgumentVector items;
};

inline const ArgumentVector& items_of(const Argument& list) {
  return reinterpret_cast<const List*>(list.payload)->items;
}

// The part of c10::TensorImpl from `sizes_and_strides_` on.
struct TensorBody {
  static constexpr size_t kInline = 5;

  size_t dimensions;
  union {
    const int64_t* spilled;
    int64_t held[2 * kInline];
  };
  int64_t storage_offset;
  int64_t elements;
  uint16_t type;
  int8_t device_type;
  int8_t device_index;
  bool has_device;

  const int64_t* sizes() const { return dimensions <= kInline ? held : spilled; }
  const int64_t* strides() const { return sizes() + std::max(dimensions, kInline); }
};

}  // namespace rankscope::torch_abi
