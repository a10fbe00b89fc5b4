#include "values/norms.h"

#include <algorithm>
#include <cmath>

#include "python/memory.h"
#include "values/contents.h"

namespace rankscope::values {
namespace {

struct BFloat16 {
  uint16_t bits;

  explicit operator double() const {
    const uint32_t wide = uint32_t{bits} << 16;
    return field_at<float>(reinterpret_cast<const char*>(&wide), 0);
  }
};

struct Float16 {
  uint16_t bits;

  // Moved into a float's fields, the number is too small by the difference of the two biases.
  explicit operator double() const {
    const uint32_t special = (bits & 0x7C00) == 0x7C00 ? 0x7F800000 : 0;
    const uint32_t wide = (bits & 0x8000u) << 16 | (bits & 0x7FFFu) << 13 | special;
    return field_at<float>(reinterpret_cast<const char*>(&wide), 0) * 0x1p112;
  }
};

// Calls `visit` with a value of the element's type. A complex number counts as two.
template <class Visit>
[[gnu::always_inline]] inline bool with_element(const ElementType& type, Visit&& visit) {
  if (type.float_bytes == 1) return false;
  if (type.float_bytes == 2) {
    type.first_non_finite == 0x7C00 ? visit(Float16{}) : visit(BFloat16{});
  } else if (type.float_bytes) {
    type.float_bytes == 4 ? visit(float{}) : visit(double{});
  } else if (type.bytes <= 2) {
    type.bytes == 1 ? visit(uint8_t{}) : visit(int16_t{});
  } else {
    type.bytes == 4 ? visit(int32_t{}) : visit(int64_t{});
  }
  return true;
}

template <class Element>
[[gnu::always_inline]] inline double element_at(const char* data, size_t index) {
  return static_cast<double>(field_at<Element>(data, index * sizeof(Element)));
}

// The compiler may not reorder a sum of floats, so the lanes are written out.
template <class Element>
[[gnu::always_inline]] inline double squares_as(const char* data, size_t bytes) {
  constexpr size_t kLanes = 16;
  const size_t count = bytes / sizeof(Element);
  double lanes[kLanes] = {}, sum = 0;
  size_t index = 0;
  for (; index + kLanes <= count; index += kLanes) {
    for (size_t lane = 0; lane < kLanes; ++lane) {
      const double value = element_at<Element>(data, index + lane);
      lanes[lane] += value * value;
    }
  }
  for (; index < count; ++index) sum += std::pow(element_at<Element>(data, index), 2);
  for (const double lane : lanes) sum += lane;
  return sum;
}

// Three times as fast as in doubles, and as exact as the result is stored. It may overflow.
[[gnu::always_inline]] inline double squares_of_floats(const char* data, size_t bytes) {
  using Vector = float __attribute__((vector_size(32)));
  constexpr size_t kVectors = 4, kChunk = 64 * kVectors * sizeof(Vector);
  double sum = 0;
  for (; bytes >= kChunk; bytes -= kChunk) {
    Vector lanes[kVectors] = {};
    for (const char* const end = data + kChunk; data < end; data += sizeof lanes) {
#pragma GCC unroll 4
      for (size_t index = 0; index < kVectors; ++index) {
        Vector values;
        std::memcpy(&values, data + index * sizeof values, sizeof values);
        lanes[index] += values * values;
      }
    }
    const Vector total = lanes[0] + lanes[1] + lanes[2] + lanes[3];
    for (size_t lane = 0; lane < sizeof total / sizeof(float); ++lane) sum += total[lane];
  }
  return sum + squares_as<float>(data, bytes);
}

RANKSCOPE_WIDE_VECTORS double squares(const ElementType& type, const char* data, size_t bytes) {
  double sum = type.float_bytes == 4 ? squares_of_floats(data, bytes) : 0;
  if (sum > 1e-30 && !std::isinf(sum)) return sum;
  with_element(type, [&](auto element) __attribute__((always_inline)) {
    sum = squares_as<decltype(element)>(data, bytes);
  });
  return sum;
}

constexpr size_t kBlocks = 32, kBlockElements = 16, kSampled = kBlocks * kBlockElements;

// Of the first run. Returns the number of elements from which the sample was taken.
size_t take_sample(const Operand& operand, std::vector<double>& sample) {
  size_t count = 0;
  with_element(*operand.type, [&](auto element) {
    using Element = decltype(element);
    const auto* data = reinterpret_cast<const char*>(operand.address);
    count = operand.run_bytes / sizeof(Element);
    const size_t spacing = std::max(count / kBlocks, kBlockElements);
    sample.resize(std::min(count, kSampled));
    for (size_t index = 0; index < sample.size(); ++index) {
      const size_t position = index / kBlockElements * spacing + index % kBlockElements;
      sample[index] = element_at<Element>(data, position);
    }
  });
  return count;
}

}  // namespace

double norm(const Operand& operand) {
  if (operand.type->float_bytes == 1) return -1;
  double sum = 0;
  for_each_run(operand, operand.address, operand.axis_count, [&](uintptr_t run) {
    sum += squares(*operand.type, reinterpret_cast<const char*>(run), operand.run_bytes);
    return true;
  });
  return std::sqrt(sum);
}

Update WeightSample::retake(const Operand& weight, const Operand* gradient) {
  std::vector<double> now, gradients;
  const size_t count = take_sample(weight, now);
  if (gradient && take_sample(*gradient, gradients) != count) gradients.clear();
  Update update;
  if (count && bytes_ == weight.run_bytes && now.size() == values_.size()) {
    double sum = 0;
    size_t pushed = 0, moved = 0;
    for (size_t index = 0; index < now.size(); ++index) {
      const double change = now[index] - values_[index];
      const bool is_pushed = gradients.empty() || gradients[index] != 0;
      sum += change * change;
      pushed += is_pushed;
      moved += is_pushed && change != 0;
    }
    update.norm = std::sqrt(sum * count / now.size());
    if (pushed) update.moved_share = static_cast<double>(moved) / pushed;
  }
  values_.swap(now);
  bytes_ = weight.run_bytes;
  return update;
}

}  // namespace rankscope::values
