#include "workers/worker_memory.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <cinttypes>
#include <cstdio>
#include <string>

namespace rankscope {
namespace {

constexpr size_t kBytesToSearch = 16 << 10;
constexpr int kMostThreads = 256;  // also ends a walk that a torn list sent round in a circle

struct Mapping {
  uintptr_t start;
  uint64_t offset;
  uint64_t inode;
  unsigned major;
  unsigned minor;
};

// Of the interpreter in this process. Its offsets move between patch releases, so we search them.
struct {
  Mapping mapping;
  uintptr_t interpreter_slot = 0;
  size_t first_thread_offset = 0;
} ours;

thread_local int memory_file = -1;
thread_local uintptr_t current_shift = 0;

std::string file_of(pid_t pid, const char* name) {
  return "/proc/" + std::to_string(pid) + "/" + name;
}

template <class Accept>
std::optional<Mapping> find_mapping(pid_t pid, Accept&& accept) {
  FILE* maps = std::fopen(file_of(pid, "maps").c_str(), "re");
  if (!maps) return std::nullopt;
  Mapping mapping;
  bool is_found = false;
  while (!is_found && std::fscanf(maps, "%" SCNxPTR "-%*x %*s %" SCNx64 " %x:%x %" SCNu64 "%*[^\n]",
                                  &mapping.start, &mapping.offset, &mapping.major, &mapping.minor,
                                  &mapping.inode) == 5) {
    is_found = accept(mapping);
  }
  std::fclose(maps);
  return is_found ? std::optional(mapping) : std::nullopt;
}

std::optional<size_t> offset_of_pointer(const void* structure, const void* target) {
  const auto start = reinterpret_cast<uintptr_t>(structure);
  for (size_t offset = 0; offset < kBytesToSearch; offset += sizeof(uintptr_t)) {
    if (read_pointer<GuardedMemory>(start + offset) == reinterpret_cast<uintptr_t>(target)) {
      return offset;
    }
  }
  return std::nullopt;
}

}  // namespace

bool WorkerMemory::prepare() {
  if (ours.interpreter_slot) return true;
  const void* runtime = dlsym(RTLD_DEFAULT, "_PyRuntime");
  Dl_info library;
  if (!kFrameLayout.known || !runtime || !dladdr(runtime, &library)) return false;
  if (!GuardedMemory::prepare()) return false;
  PyInterpreterState* interpreter = PyInterpreterState_Main();
  const auto slot = offset_of_pointer(runtime, interpreter);
  std::optional<size_t> first_thread;
  // A native thread may put its state at the head meanwhile, which it does without the GIL.
  for (const void* head = nullptr; head != PyInterpreterState_ThreadHead(interpreter);) {
    head = PyInterpreterState_ThreadHead(interpreter);
    first_thread = offset_of_pointer(interpreter, head);
  }
  const auto mapping = find_mapping(getpid(), [&](const Mapping& candidate) {
    return candidate.start == reinterpret_cast<uintptr_t>(library.dli_fbase);
  });
  if (!slot || !first_thread || !mapping) return false;
  ours.mapping = *mapping;
  ours.first_thread_offset = *first_thread;
  ours.interpreter_slot = reinterpret_cast<uintptr_t>(runtime) + *slot;
  return true;
}

std::optional<uintptr_t> WorkerMemory::find_shift(pid_t pid) {
  const auto theirs = find_mapping(pid, [](const Mapping& candidate) {
    return candidate.inode == ours.mapping.inode && candidate.major == ours.mapping.major &&
           candidate.minor == ours.mapping.minor && candidate.offset == ours.mapping.offset;
  });
  return theirs ? std::optional(theirs->start - ours.mapping.start) : std::nullopt;
}

// Opened for each sample: a descriptor that stayed open would be inherited by every later worker.
WorkerMemory::WorkerMemory(pid_t pid, uintptr_t shift) {
  memory_file = open(file_of(pid, "mem").c_str(), O_RDONLY | O_CLOEXEC);
  current_shift = shift;
}

WorkerMemory::~WorkerMemory() {
  if (memory_file >= 0) close(memory_file);
  memory_file = -1;
}

const char* WorkerMemory::view(uintptr_t address, size_t bytes, char* buffer) {
  const ssize_t got = pread(memory_file, buffer, bytes, static_cast<off_t>(address));
  return got == static_cast<ssize_t>(bytes) ? buffer : nullptr;
}

// The list begins with the newest thread. In a forked child, the oldest is the one that forked.
uintptr_t WorkerMemory::main_thread_state() const {
  const uintptr_t interpreter = read_pointer<WorkerMemory>(ours.interpreter_slot + current_shift);
  if (!interpreter) return 0;
  uintptr_t state = read_pointer<WorkerMemory>(interpreter + ours.first_thread_offset);
  for (int count = 0; state && count < kMostThreads; ++count) {
    const uintptr_t older = read_pointer<WorkerMemory>(state + kFrameLayout.thread_next);
    if (!older) return state;
    state = older;
  }
  return 0;
}

template <>
uintptr_t code_type_in<WorkerMemory>() {
  return reinterpret_cast<uintptr_t>(&PyCode_Type) + current_shift;
}

}  // namespace rankscope
