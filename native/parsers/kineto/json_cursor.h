// Finds where JSON values end, in a buffer that may stop anywhere. It builds nothing.
#pragma once

#include <cstring>
#include <string_view>

namespace rankscope::kineto {

enum class Scan { kOk, kNeedsMore, kInvalid };

inline bool is_space(char c) { return c == ' ' || c == '\n' || c == '\t' || c == '\r'; }

// It lets pass what torch writes and is harmless: control codes and unknown escapes in strings,
// bare words such as nan, and a comma before a closing bracket.
class Cursor {
 public:
  static constexpr int kDeepestNesting = 64;

  explicit Cursor(std::string_view text) : at_(text.data()), end_(text.data() + text.size()) {}

  std::string_view rest() const { return {at_, static_cast<size_t>(end_ - at_)}; }
  char peek() const { return *at_; }
  void advance(size_t count = 1) { at_ += count; }

  // False if nothing follows the space.
  bool skip_space() {
    while (at_ != end_ && is_space(*at_)) ++at_;
    return at_ != end_;
  }

  // `text` is the value as written, with its quotes or brackets.
  Scan value(std::string_view& text, int depth = 0) {
    if (!skip_space()) return Scan::kNeedsMore;
    const char* first = at_;
    const Scan scan = *at_ == '"'                  ? skip_string()
                      : *at_ == '{' || *at_ == '[' ? skip_nested(depth + 1)
                                                   : skip_word();
    text = {first, static_cast<size_t>(at_ - first)};
    return scan;
  }

  // Reads `"name":`, and stops at the value.
  Scan key(std::string_view& name) {
    if (*at_ != '"') return Scan::kInvalid;
    const char* first = at_ + 1;
    if (const Scan scan = skip_string(); scan != Scan::kOk) return scan;
    name = {first, static_cast<size_t>(at_ - 1 - first)};
    if (!skip_space()) return Scan::kNeedsMore;
    if (*at_++ != ':') return Scan::kInvalid;
    return skip_space() ? Scan::kOk : Scan::kNeedsMore;
  }

  // Starts at a `{`. `read_value(name)` must move past the member's value.
  template <typename ReadValue>
  Scan members(ReadValue&& read_value) {
    return items('}', [&] {
      std::string_view name;
      const Scan scan = key(name);
      return scan == Scan::kOk ? read_value(name) : scan;
    });
  }

 private:
  template <typename ReadItem>
  Scan items(char closer, ReadItem&& read_item) {
    for (++at_; skip_space();) {
      if (*at_ == closer) return ++at_, Scan::kOk;
      if (const Scan scan = read_item(); scan != Scan::kOk) return scan;
      if (!skip_space()) break;
      if (*at_ == ',') {
        ++at_;
      } else if (*at_ != closer) {
        return Scan::kInvalid;
      }
    }
    return Scan::kNeedsMore;
  }

  Scan skip_nested(int depth) {
    if (depth > kDeepestNesting) return Scan::kInvalid;
    std::string_view unused;
    if (*at_ == '[') return items(']', [&] { return value(unused, depth); });
    return members([&](std::string_view) { return value(unused, depth); });
  }

  Scan skip_string() {
    for (const char* from = at_ + 1;;) {
      const auto* quote = static_cast<const char*>(std::memchr(from, '"', end_ - from));
      if (quote == nullptr) return Scan::kNeedsMore;
      const char* escapes = quote;
      while (escapes[-1] == '\\') --escapes;  // the opening quote stops this
      from = quote + 1;
      if ((quote - escapes) % 2 == 0) return at_ = from, Scan::kOk;
    }
  }

  Scan skip_word() {
    const char* first = at_;
    while (at_ != end_ && is_word(*at_)) ++at_;
    return at_ == end_ ? Scan::kNeedsMore : at_ == first ? Scan::kInvalid : Scan::kOk;
  }

  static bool is_word(char c) {
    return (c >= '-' && c <= '9') || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z') || c == '+';
  }

  const char* at_;
  const char* end_;
};

}  // namespace rankscope::kineto
