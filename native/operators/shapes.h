// The dtypes and shapes of an operator's tensors, each distinct list written once.
#pragma once

#include "recorder/recorder.h"
#include "torch/boxed_tensors.h"

namespace rankscope {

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
