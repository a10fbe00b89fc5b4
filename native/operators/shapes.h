// The dtypes and shapes of an operator's tensors, each distinct list written once.
#pragma once

#include "recorder/recorder.h"
#include "torch/boxed_tensors.h"

namespace rankscope {

// `tensor` is a c10::TensorImpl on the CPU: float64, of shape (3, 5) and strides (7, 1).
// Until this has found its fields, no shape is read.
bool find_tensor_fields(uintptr_t tensor);
bool knows_tensor_fields();

class ShapeTable {
 public:
  explicit ShapeTable(Recorder& recorder);

  // The `number` of a row of the ring. 0 if there is no tensor, or if the ring is full.
  uint16_t intern(torch_abi::Arguments arguments);

 private:
  struct Tensors;
  uint16_t add(const Tensors& tensors, uint64_t hash);

  Recorder& recorder_;
  Ring& ring_;
  IdCache numbers_;
  std::atomic<uint32_t> used_{0};
};

}  // namespace rankscope
