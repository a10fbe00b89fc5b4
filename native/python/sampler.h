// Samples the Python stacks of all threads from a native thread. It takes no GIL, so it works while
// the GIL is stuck, and it reads only through the kernel, so it cannot crash the process.
#pragma once

#include <unordered_map>
#include <vector>

#include "python/frame_walk.h"

namespace rankscope {

class Sampler {
 public:
  // Needs the GIL. The calling thread counts as the main one.
  explicit Sampler(Recorder& recorder);

  void sample_all();
  void forget_all();

  Recorder& recorder;

 private:
  struct Followed {
    RecordId row = 0;
    RecordId sample = 0;
    uint64_t hash = 0;
    uint64_t root = 0;
    int64_t cpu_ns = -1;
    StackId stack = 0;
    uint32_t repeats = 0;
    uint64_t round = 0;
    bool is_exact = false;
  };

  uintptr_t first_thread() const;
  uint32_t id_of(const char* thread_state) const;
  void sample(uintptr_t thread_state, uint32_t id, Followed& thread);
  template <class Memory>
  bool read_untorn(uintptr_t thread_state, Followed& thread, uint64_t& hash);
  void record(uint32_t id, Followed& thread, bool changed);
  void release(Followed& thread);

  Ring& samples_;
  Ring& threads_;
  PyInterpreterState* const interpreter_;
  const unsigned long main_handle_;
  const uint32_t main_id_;
  const size_t id_in_handle_;
  uint64_t round_ = 0;
  std::unordered_map<uint32_t, Followed> followed_;
  std::vector<RecordId> free_rows_;
  RawStack stack_;
  NameBuffer names_;
};

}  // namespace rankscope
