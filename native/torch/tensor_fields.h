// A tensor's shape, element type and device. Their place in a c10::TensorImpl is measured.
#pragma once

#include <atomic>
#include <string_view>

#include "torch/boxed_tensors.h"

namespace rankscope::torch_abi {

// 0 until `find_tensor_fields` has succeeded.
inline std::atomic<size_t> tensor_body_offset{0};

// `tensor` is a c10::TensorImpl on the CPU: float64, of shape (3, 5) and strides (7, 1).
bool find_tensor_fields(uintptr_t tensor);

inline bool knows_tensor_fields() { return tensor_body_offset.load(std::memory_order_relaxed); }

inline const TensorBody& body_of(uintptr_t tensor) {
  const size_t offset = tensor_body_offset.load(std::memory_order_relaxed);
  return *reinterpret_cast<const TensorBody*>(tensor + offset);
}

// As in Python, less "torch.". Empty for a type that we do not know.
std::string_view type_name(const TensorBody& body);

}  // namespace rankscope::torch_abi
