#pragma once

#include <string>
#include <string_view>

namespace rankscope {

// The text as a JSON string. It may be in any encoding, so only ASCII is kept.
inline std::string json_string(std::string_view text) {
  std::string quoted = "\"";
  for (const unsigned char letter : text) {
    if (letter == '\n') {
      quoted += "\\n";
    } else if (letter == '"' || letter == '\\') {
      quoted += {'\\', static_cast<char>(letter)};
    } else {
      quoted += letter < ' ' || letter > '~' ? '?' : letter;
    }
  }
  return quoted + '"';
}

}  // namespace rankscope
