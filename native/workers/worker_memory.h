// Reads a child process that runs the same interpreter as we do. It never stops or changes it.
#pragma once

#include <sys/types.h>

#include <optional>

#include "python/frame_walk.h"

namespace rankscope {

// A `Memory` for the frame walk. It reads the process of the calling thread's live instance.
class WorkerMemory {
 public:
  // Needs the GIL, and must come first. False if this interpreter's layout is not understood.
  static bool prepare();
  // How far from ours the process has mapped the interpreter. Nothing until it has done so.
  static std::optional<uintptr_t> find_shift(pid_t pid);

  WorkerMemory(pid_t pid, uintptr_t shift);
  WorkerMemory(const WorkerMemory&) = delete;
  ~WorkerMemory();

  static const char* view(uintptr_t address, size_t bytes, char* buffer);
  // 0 if it cannot be read.
  uintptr_t main_thread_state() const;
};

template <>
uintptr_t code_type_in<WorkerMemory>();

}  // namespace rankscope
