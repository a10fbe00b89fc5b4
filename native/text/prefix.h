#pragma once

#include <string_view>

namespace rankscope {

// std::string_view has this only from C++20 on.
inline bool starts_with(std::string_view text, std::string_view prefix) {
  return text.substr(0, prefix.size()) == prefix;
}

}  // namespace rankscope
