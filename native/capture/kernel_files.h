// Reads /proc and /sys with the GIL held. Python would release it four times for one file, and
// beside a busy thread each time costs the training thread 5 ms.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <string>

namespace rankscope {

// Empty if it cannot be read. Not for a file on a disk, which may stall.
inline std::string read_kernel_file(const char* path) {
  const int descriptor = open(path, O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return {};
  std::string text;
  char buffer[4096];
  ssize_t length;
  while ((length = read(descriptor, buffer, sizeof buffer)) > 0) text.append(buffer, length);
  close(descriptor);
  return length < 0 ? std::string() : text;
}

}  // namespace rankscope
