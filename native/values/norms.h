// The sizes of tensors in host memory, and of their changes.
#pragma once

#include "values/operand.h"

namespace rankscope::values {

// -1 for an 8-bit float, whose formats are not told apart here.
double norm(const Operand& operand);

// Both are -1 if there was no sample of the same tensor before.
struct Update {
  double norm = -1;         // of the whole tensor, estimated
  double moved_share = -1;  // of the elements that have a gradient
};

// A few elements of a weight. A whole copy would double the model's memory.
class WeightSample {
 public:
  Update retake(const Operand& weight, const Operand* gradient);

 private:
  std::vector<double> values_;
  size_t bytes_ = 0;
};

}  // namespace rankscope::values
