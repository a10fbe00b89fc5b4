// The live bytes of host tensors for each allocating stack, kept in place in one dump.
#pragma once

#include <utility>
#include <vector>

#include "allocations/block_table.h"
#include "recorder/recorder.h"

namespace rankscope {

// Never destroyed: its blocks may outlive the recording.
class Ledger {
 public:
  explicit Ledger(Recorder& recorder);

  // Most allocations are scalars, which weigh far less than the tensor objects around them.
  bool wants(size_t bytes) const { return bytes > kScalarBytes || load_relaxed(wants_scalars_); }
  void want_scalars(bool wanted) { store_relaxed(wants_scalars_, wanted); }

  // These three neither block nor allocate, on any thread.
  void add(const void* block, size_t bytes);
  // Whether the block was one of ours.
  bool remove(const void* block);
  void note_failure(size_t requested);

  int64_t live_bytes() const { return load_relaxed(live_bytes_); }
  // 0 for an unknown block.
  StackId stack_of(const void* block) const;
  // Adds a row to the table "memory".
  void log_level();
  // Copies the live figures to the sampled ones, and returns by how much stacks have changed.
  std::vector<std::pair<StackId, int64_t>> sample();

  Recorder& recorder;

 private:
  static constexpr size_t kScalarBytes = 64;

  struct Site;
  // Its id in `sites_`.
  RecordId site_of(StackId stack);
  RecordId current_site();
  template <class Visit>
  void each_site(Visit&& visit);

  Ring& sites_;
  Ring& levels_;
  Ring& failures_;
  IdCache site_ids_;
  // By the addresses in the frames alone, which freed code can pass on. So each sample clears it.
  uint64_t recent_sites_[1024] = {};
  BlockTable blocks_;
  int64_t live_bytes_ = 0;
  bool wants_scalars_ = false;
};

}  // namespace rankscope
