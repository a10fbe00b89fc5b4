// Passes over the elements of a tensor in host memory.
#pragma once

#include "values/operand.h"

namespace rankscope::values {

// The worst value in a tensor, as in rankscope_sanitizer/nan/records.py.
enum class Finiteness : uint8_t { kFinite, kInfinite, kNan, kUnmeasured };

Finiteness finiteness(const Operand& operand);

// For memory that may have been freed, which counts as finite.
Finiteness guarded_finiteness(const Operand& operand);

// 0 for all zeros. It reads only a few KiB of a large tensor if `sampled`.
uint32_t checksum(const Operand& operand, bool sampled);

}  // namespace rankscope::values
