#include "values/contents.h"

#include <algorithm>
#include <limits>
#include <memory>
#include <utility>

#include "python/memory.h"

namespace rankscope::values {
namespace {

// Without its sign, a float orders like the integer of the same bits, and that loop vectorizes.
template <class Bits>
[[gnu::always_inline]] inline uint64_t largest_as(const char* data, size_t bytes) {
  Bits largest = 0;
  for (size_t index = 0; index < bytes / sizeof(Bits); ++index) {
    const Bits bits = field_at<Bits>(data, index * sizeof(Bits)) & std::numeric_limits<Bits>::max();
    largest = bits > largest ? bits : largest;
  }
  return largest;
}

RANKSCOPE_WIDE_VECTORS uint64_t largest_magnitude(const char* data, size_t bytes, size_t width) {
  switch (width) {
    case 1:
      return largest_as<int8_t>(data, bytes);
    case 2:
      return largest_as<int16_t>(data, bytes);
    case 4:
      return largest_as<int32_t>(data, bytes);
    default:
      return largest_as<int64_t>(data, bytes);
  }
}

template <class Memory>
Finiteness scan(const Operand& operand, char* buffer, size_t chunk) {
  const ElementType& type = *operand.type;
  if (!type.float_bytes) return Finiteness::kFinite;
  if (!operand.on_host) return Finiteness::kUnmeasured;
  uint64_t largest = 0;
  for_each_run(operand, operand.address, operand.axis_count, [&](uintptr_t run) {
    for (size_t done = 0; done < operand.run_bytes && largest < type.first_nan; done += chunk) {
      const size_t bytes = std::min(chunk, operand.run_bytes - done);
      const char* data = Memory::view(run + done, bytes, buffer);
      if (!data) return false;
      largest = std::max(largest, largest_magnitude(data, bytes, type.float_bytes));
    }
    return largest < type.first_nan;
  });
  if (largest < type.first_non_finite) return Finiteness::kFinite;
  return largest < type.first_nan ? Finiteness::kInfinite : Finiteness::kNan;
}

constexpr size_t kLanes = 32, kBlockBytes = kLanes * sizeof(uint32_t);
using Lanes = std::array<uint32_t, kLanes>;

// One to one in each argument, so a single changed word always changes the sum.
template <class Words>
[[gnu::always_inline]] inline void stir(Words& state, const Words& words) {
  const Words sum = state + words;
  state = (sum << 13 | sum >> 19) * 0x9E3779B1u;
}

// Only whole blocks.
RANKSCOPE_WIDE_VECTORS void absorb(Lanes& state, const char* data, size_t bytes) {
  // Written as vectors, since the compiler keeps an array of lanes in memory at a third of the
  // speed.
  using Vector = uint32_t __attribute__((vector_size(32)));
  constexpr size_t kVectors = kBlockBytes / sizeof(Vector);
  Vector lanes[kVectors];
  std::memcpy(lanes, state.data(), sizeof lanes);
  for (const char* const end = data + bytes; data < end; data += kBlockBytes) {
#pragma GCC unroll 8
    for (size_t index = 0; index < kVectors; ++index) {
      Vector words;
      std::memcpy(&words, data + index * sizeof words, sizeof words);
      stir(lanes[index], words);
    }
  }
  std::memcpy(state.data(), lanes, sizeof lanes);
}

// Takes bytes in pieces of any size, and gives the same for the same bytes.
class Hasher {
 public:
  void add(const char* data, size_t bytes) {
    if (held_) {
      const size_t taken = std::min(bytes, sizeof buffer_ - held_);
      hold(data, taken);
      data += taken, bytes -= taken;
      if (held_ < sizeof buffer_) return;
      absorb(lanes_, buffer_, std::exchange(held_, 0));
    }
    const size_t direct = bytes < 2 * kBlockBytes ? 0 : bytes - bytes % kBlockBytes;
    if (direct) absorb(lanes_, data, direct);
    hold(data + direct, bytes - direct);
  }

  uint32_t finish() {
    const size_t padding = -held_ % kBlockBytes;
    std::memset(buffer_ + held_, 0, padding);
    absorb(lanes_, buffer_, held_ + padding);
    uint32_t sum = 0;
    for (const uint32_t lane : lanes_) stir(sum, lane);
    return sum;
  }

 private:
  void hold(const char* data, size_t bytes) {
    std::memcpy(buffer_ + held_, data, bytes);
    held_ += bytes;
  }

  Lanes lanes_{};
  size_t held_ = 0;
  char buffer_[16 * kBlockBytes];
};

}  // namespace

Finiteness finiteness(const Operand& operand) {
  return scan<DirectMemory>(operand, nullptr, size_t{1} << 20);
}

Finiteness guarded_finiteness(const Operand& operand) {
  constexpr size_t kChunk = 1 << 16;
  const std::unique_ptr<char[]> buffer(new char[kChunk]);
  return scan<GuardedMemory>(operand, buffer.get(), kChunk);
}

uint32_t checksum(const Operand& operand, bool sampled) {
  constexpr size_t kSamples = 16, kSampleBytes = 2 * kBlockBytes;
  Hasher hasher;
  for_each_run(operand, operand.address, operand.axis_count, [&](uintptr_t run) {
    const auto* data = reinterpret_cast<const char*>(run);
    if (sampled && operand.run_bytes > kSamples * kSampleBytes) {
      for (size_t sample = 0; sample < kSamples; ++sample) {
        hasher.add(data + operand.run_bytes / kSamples * sample, kSampleBytes);
      }
    } else {
      hasher.add(data, operand.run_bytes);
    }
    return true;
  });
  return hasher.finish();
}

std::optional<uint32_t> guarded_checksum(const Operand& operand) {
  constexpr size_t kChunk = 1 << 16;
  const std::unique_ptr<char[]> buffer(new char[kChunk]);
  Hasher hasher;
  const bool is_whole =
      for_each_run(operand, operand.address, operand.axis_count, [&](uintptr_t run) {
        for (size_t done = 0; done < operand.run_bytes; done += kChunk) {
          const size_t bytes = std::min(kChunk, operand.run_bytes - done);
          const char* data = GuardedMemory::view(run + done, bytes, buffer.get());
          if (!data) return false;
          hasher.add(data, bytes);
        }
        return true;
      });
  return is_whole ? std::optional(hasher.finish()) : std::nullopt;
}

}  // namespace rankscope::values
