// Passes over the elements of a tensor in host memory.
#pragma once

#include <optional>

#include "values/operand.h"

#if defined(__x86_64__) && defined(__GLIBC__)
#define RANKSCOPE_WIDE_VECTORS __attribute__((target_clones("avx2", "default")))
#else
#define RANKSCOPE_WIDE_VECTORS
#endif

namespace rankscope::values {

// The worst value in a tensor, as in rankscope_sanitizer/nan/records.py.
enum class Finiteness : uint8_t { kFinite, kInfinite, kNan, kUnmeasured };

Finiteness finiteness(const Operand& operand);

// For memory that may have been freed, which counts as finite.
Finiteness guarded_finiteness(const Operand& operand);

// 0 for all zeros. It reads only a few KiB of a large tensor if `sampled`.
uint32_t checksum(const Operand& operand, bool sampled);

// For memory that may have been freed.
std::optional<uint32_t> guarded_checksum(const Operand& operand);

}  // namespace rankscope::values
