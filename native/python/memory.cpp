#include "python/memory.h"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <atomic>

namespace rankscope {
namespace {

std::atomic<pid_t> own_pid{0};
// Some seccomp profiles refuse process_vm_readv and still allow this file.
std::atomic<int> memory_file{-1};

bool can_read() {
  char probe = 0, buffer;
  return GuardedMemory::view(reinterpret_cast<uintptr_t>(&probe), 1, &buffer);
}

}  // namespace

bool GuardedMemory::prepare() {
  if (own_pid.exchange(getpid()) == getpid()) return can_read();
  if (const int parents = memory_file.exchange(-1); parents >= 0) close(parents);
  if (can_read()) return true;
  memory_file = open("/proc/self/mem", O_RDONLY | O_CLOEXEC);
  return can_read();
}

const char* GuardedMemory::view(uintptr_t address, size_t bytes, char* buffer) {
  const iovec local{buffer, bytes}, remote{reinterpret_cast<void*>(address), bytes};
  const int file = memory_file;
  const ssize_t got = file >= 0 ? pread(file, buffer, bytes, address)
                                : process_vm_readv(own_pid, &local, 1, &remote, 1, 0);
  return got == static_cast<ssize_t>(bytes) ? buffer : nullptr;
}

}  // namespace rankscope
