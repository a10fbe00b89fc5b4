// What a JSON value, as written in the file, stands for.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace rankscope::kineto {

// Sums of two numbers of this size still fit 64 bits.
constexpr int64_t kLargestNumber = (int64_t{1} << 62) - 1;

std::string_view unquoted(std::string_view value);

// Appends a string with its escapes resolved, or any other value as it is.
void append_text(std::string_view value, std::string& out);

// The number times 10^decimals, rounded, with no floating point on the way.
std::optional<int64_t> scaled_number(std::string_view value, int decimals);

inline int64_t integer_or(std::string_view value, int64_t fallback) {
  return value.empty() ? fallback : scaled_number(value, 0).value_or(fallback);
}

}  // namespace rankscope::kineto
