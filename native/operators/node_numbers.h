// The number that a forward operator shares with the autograd node that it makes.
//
// torch keeps it in fields of RecordFunction, which move between versions. So they are found by
// letting torch fill in an object of our own.
#pragma once

#include <cstring>

#include "torch/abi.h"
#include "torch/boxed_tensors.h"

namespace rankscope {

class NodeNumbers {
 public:
  // On a torch where the fields are not found, every number is -1.
  static NodeNumbers find();

  int64_t of_operator(const torch_abi::RecordFunction& function) const {
    return on_this_thread(sequence_of(function));
  }

  int64_t on_this_thread(int64_t sequence) const {
    return sequence < 0 || !current_thread_ ? -1 : combine(sequence, current_thread_());
  }

  int64_t of_node(const torch_abi::RecordFunction& function) const {
    const int64_t sequence = sequence_of(function);
    return sequence < 0 ? -1 : combine(sequence, word(function, forward_thread_word_));
  }

  // Empty unless a callback has asked for them.
  torch_abi::Arguments arguments_of(const torch_abi::RecordFunction& function) const {
    if (!sequence_word_) return {};
    return {reinterpret_cast<const torch_abi::Argument*>(word(function, sequence_word_ + 1)),
            static_cast<size_t>(word(function, sequence_word_ + 2))};
  }

 private:
  // Each thread counts its own nodes.
  static int64_t combine(int64_t sequence, uint64_t thread) {
    return (thread & 0xfff) << 40 | (sequence & ((int64_t{1} << 40) - 1));
  }

  static int64_t word(const torch_abi::RecordFunction& function, size_t index) {
    int64_t value;
    std::memcpy(&value, reinterpret_cast<const char*>(&function) + 8 * index, 8);
    return value;
  }

  int64_t sequence_of(const torch_abi::RecordFunction& function) const {
    return sequence_word_ ? word(function, sequence_word_) : -1;
  }

  size_t sequence_word_ = 0;
  size_t forward_thread_word_ = 0;
  uint64_t (*current_thread_)() = nullptr;
};

}  // namespace rankscope
