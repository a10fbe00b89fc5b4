#include "parsers/kineto/json_values.h"

#include <algorithm>
#include <charconv>
#include <iterator>

#include "text/utf8.h"

namespace rankscope::kineto {
namespace {

constexpr std::string_view kEscapes = "\"\\/bfnrt";
constexpr std::string_view kEscaped = "\"\\/\b\f\n\r\t";

bool is_digit(char c) { return c >= '0' && c <= '9'; }

// Takes `\uXXXX` off the front.
std::optional<uint32_t> take_code_unit(std::string_view& text) {
  if (text.size() < 6 || text.substr(0, 2) != "\\u") return std::nullopt;
  uint32_t unit = 0;
  if (std::from_chars(text.data() + 2, text.data() + 6, unit, 16).ptr != text.data() + 6) {
    return std::nullopt;
  }
  text.remove_prefix(6);
  return unit;
}

bool append_unescaped(std::string_view text, std::string& out) {
  for (size_t slash; (slash = text.find('\\')) != text.npos;) {
    out.append(text.substr(0, slash));
    text.remove_prefix(slash);
    if (auto point = take_code_unit(text)) {
      std::string_view after = text;
      const uint32_t low = take_code_unit(after).value_or(0);
      if (*point >> 10 == 0x36 && low >> 10 == 0x37) {
        point = 0x10000 + ((*point & 0x3FF) << 10) + (low & 0x3FF);
        text = after;
      }
      append_utf8(std::back_inserter(out), *point);
      continue;
    }
    const size_t which = text.size() < 2 ? kEscapes.npos : kEscapes.find(text[1]);
    if (which == kEscapes.npos) return false;
    out.push_back(kEscaped[which]);
    text.remove_prefix(2);
  }
  out.append(text);
  return true;
}

// In `C:\new\train.py` and `torch\nn\functional.py(9): relu`, every escape happens to be valid.
bool is_unescaped_path(std::string_view text) {
  const size_t slash = text.find('\\');
  if (slash == text.npos || text.find_first_of("\\\"u/", slash + 1) == slash + 1) return false;
  const bool has_drive = slash == 2 && text[1] == ':' && text[0] >= 'A' && text[0] <= 'Z';
  return has_drive || text.find(".py(", slash) != text.npos;
}

}  // namespace

std::string_view unquoted(std::string_view value) {
  return value.size() >= 2 && value.front() == '"' ? value.substr(1, value.size() - 2) : value;
}

void append_text(std::string_view value, std::string& out) {
  const std::string_view text = unquoted(value);
  const size_t size = out.size();
  // One wrong escape shows that the writer escaped nothing.
  if (is_unescaped_path(text) || !append_unescaped(text, out)) {
    out.resize(size);
    out.append(text);
  }
}

std::optional<int64_t> scaled_number(std::string_view value, int decimals) {
  std::string_view text = unquoted(value);
  const bool negative = !text.empty() && text.front() == '-';
  text.remove_prefix(negative);
  size_t length = 0, point = text.npos;
  for (; length < text.size(); ++length) {
    if (is_digit(text[length])) continue;
    if (text[length] != '.' || point != text.npos) break;
    point = length;
  }
  if (length == (point == text.npos ? 0 : 1)) return std::nullopt;
  int16_t exponent = 0;
  if (length < text.size()) {
    if ((text[length] | 0x20) != 'e' || length + 1 == text.size()) return std::nullopt;
    const char* last = text.data() + text.size();
    const auto read =
        std::from_chars(text.data() + length + 1 + (text[length + 1] == '+'), last, exponent);
    if (read.ec != std::errc() || read.ptr != last) return std::nullopt;
  }
  const int64_t whole_digits = static_cast<int64_t>(std::min(point, length)) + decimals + exponent;
  int64_t number = 0;
  size_t at = 0;
  const auto next_digit = [&] {
    at += at == point;
    return at < length ? text[at++] - '0' : 0;
  };
  for (int64_t place = 0; place < whole_digits && (at < length || number != 0); ++place) {
    if (number >= kLargestNumber / 10) return std::nullopt;
    number = number * 10 + next_digit();
  }
  number += whole_digits >= 0 && next_digit() >= 5;
  return negative ? -number : number;
}

}  // namespace rankscope::kineto
