// The arguments of a boxed call of a c10d operator.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "torch/tensor_fields.h"

namespace rankscope::collectives {

// As `Operator` in flight_recorder's capture/c10d/operators.py.
struct Operator {
  using Position = std::optional<uint8_t>;

  uint8_t op;
  bool blocks;
  uint8_t argument_count;
  uint8_t process_group;
  Position reads, writes, reduce_op, peer, tag, input_splits, output_splits;
};

class CallArguments {
 public:
  CallArguments(const Operator& op, const torch_abi::ArgumentVector& stack)
      : op_(op), first_(stack.last - op.argument_count) {}

  // Its address, as a c10d::ProcessGroup.
  uintptr_t process_group() const;
  int64_t peer() const { return op_.peer ? first_[*op_.peer].payload : -1; }
  int64_t tag() const { return op_.tag ? first_[*op_.tag].payload : 0; }
  // The tensor that decides on the backend. Null if there is none.
  const torch_abi::TensorBody* first_tensor() const;

  // Of all that `text` holds. Nothing if a tensor is undefined or of a type that we do not know.
  std::optional<uint64_t> hash() const;
  // As capture/c10d/calls.py writes it.
  std::string text(const std::vector<std::string>& reduce_op_names) const;

 private:
  template <class Visit>
  void for_each_tensor(Operator::Position position, Visit&& visit) const;
  template <class Visit>
  void for_each_split(Operator::Position position, Visit&& visit) const;
  std::string tensors_text(Operator::Position position) const;
  std::string splits_text(Operator::Position position) const;

  const Operator& op_;
  const torch_abi::Argument* const first_;
};

}  // namespace rankscope::collectives
