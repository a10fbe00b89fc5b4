// The tensors of an operator call, read straight from torch's objects.
//
// Nothing here is compiled against torch. rankscope_sanitizer/tap/layout.py finds each offset in
// the running process, by looking for values that it planted, and refuses a torch in which it finds
// none.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace rankscope::values {

// Bit patterns, less the sign, from which on a float is not finite and from which on it is NaN.
struct ElementType {
  uint8_t bytes = 0;        // 0: a type that we do not know
  uint8_t float_bytes = 0;  // 0: not a float; half of `bytes` for a complex number
  uint64_t first_non_finite = 0;
  uint64_t first_nan = 0;
};

struct TorchLayout {
  size_t call_inputs, call_outputs;  // in at::RecordFunction
  size_t tensor_storage, tensor_body, tensor_keys;
  size_t storage_data, storage_bytes;
  size_t list_items;
  uint32_t tensor_tag, double_tag, list_tag;
  uint64_t plain_keys;  // a tensor with any other dispatch key has no elements of its own
  int8_t meta_device;
  std::array<ElementType, 64> types;
};

// How the arguments that are no tensors are boxed.
struct ScalarLayout {
  uint32_t int_tag, bool_tag, string_tag, generator_tag;
  size_t string_text;                            // the pointer to a string's characters
  size_t wrapped_number_at, wrapped_number_bit;  // in a tensor that stands for a Python number
};

inline TorchLayout layout;
inline ScalarLayout scalar_layout;

// c10::IValue
struct Boxed {
  uint64_t payload;
  uint32_t tag;
};

struct BoxedRange {
  const Boxed* first;
  const Boxed* last;

  const Boxed* begin() const { return first; }
  const Boxed* end() const { return last; }
  size_t size() const { return last - first; }
};

enum class Use : uint8_t { kNone, kRead, kUpdate, kOverwrite };  // as in tap/operators.py

// Runs of `run_bytes`, repeated along `axes`. Axes that only repeat or reorder elements are gone.
struct Operand {
  struct Axis {
    int64_t count, stride_bytes;
  };
  static constexpr size_t kMostAxes = 6;

  uintptr_t tensor, storage, base, address;
  size_t storage_bytes, run_bytes, span_bytes;
  const ElementType* type;
  Use use;
  bool on_host;
  int8_t device;
  uint8_t axis_count;
  Axis axes[kMostAxes];  // the shortest stride first

  bool is_read() const { return use == Use::kRead || use == Use::kUpdate; }
  bool is_written() const { return use >= Use::kUpdate; }
};

enum class Found { kPlain, kEmpty, kWrapper };

// `tensor` is a c10::TensorImpl.
Found describe_tensor(uintptr_t tensor, Use use, Operand& operand);

// A hash of a plain tensor's element type, sizes and strides.
uint64_t geometry_of(uintptr_t tensor);

// Appends the tensors in a value. False if one is a subclass, sparse, batched or otherwise wrapped.
bool add_operands(const Boxed& value, Use use, std::vector<Operand>& operands);

// Calls `visit(address)` for each run, until it returns false.
template <class Visit>
bool for_each_run(const Operand& operand, uintptr_t address, size_t axes, Visit&& visit) {
  if (!axes) return visit(address);
  const Operand::Axis& axis = operand.axes[axes - 1];
  for (int64_t index = 0; index < axis.count; ++index) {
    if (!for_each_run(operand, address + index * axis.stride_bytes, axes - 1, visit)) return false;
  }
  return true;
}

}  // namespace rankscope::values
