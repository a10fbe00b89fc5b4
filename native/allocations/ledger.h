// The live bytes of host tensors for each allocating stack, and their peak, in place in one dump.
//
// Walking the stack is most of an allocation's cost. So a small block gets its stack only in a
// detailed step, while `want_lines` holds, or if it makes a new peak.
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
  void want_lines(bool wanted) { store_relaxed(wants_lines_, wanted); }

  // These three neither block nor allocate, on any thread.
  void add(const void* pointer, size_t bytes);
  // Whether the block was one of ours.
  bool remove(const void* pointer);
  void note_failure(size_t requested);

  int64_t live_bytes() const { return load_relaxed(live_) >> kCountBits; }
  int64_t live_blocks() const { return load_relaxed(live_) & kCountMask; }
  // All bytes that were ever allocated. Threads that allocate at once may lose a few.
  int64_t turnover() const { return load_relaxed(turnover_); }
  // It changes with each new peak.
  uint32_t peak_number() const { return load_relaxed(peak_number_); }
  // A live block's stack, and whether it was already live at the peak.
  std::optional<std::pair<StackId, bool>> look_up(const void* pointer) const;
  // Adds a row to the table "memory". Whether there was a new peak since the last row.
  bool log_level();
  // Copies the live figures to the sampled ones, and returns by how much stacks have changed.
  std::vector<std::pair<StackId, int64_t>> sample();

  Recorder& recorder;

 private:
  static constexpr size_t kScalarBytes = 64;
  // A total has its bytes above its number of blocks, so that one atomic addition changes both.
  static constexpr int kCountBits = 22;
  static constexpr uint64_t kCountMask = (uint64_t{1} << kCountBits) - 1;

  struct Site;
  // Its id in `sites_`.
  RecordId site_of(StackId stack);
  RecordId current_site();
  void save_for_peak(Site& site);
  void change(Site& site, int64_t bytes, int32_t blocks);
  void update_site_without_stack();
  void note_peak(int64_t live, StackId stack);
  template <class Visit>
  void each_site(Visit&& visit);

  // A block without a stack touches only these, which fill one cache line, and its entry.
  alignas(64) uint64_t live_ = 0;
  int64_t turnover_ = 0;
  int64_t high_since_level_ = 0;
  int64_t next_peak_ = 0;  // more than this makes a new peak
  uint32_t peak_number_ = 0;
  bool wants_scalars_ = false;
  bool wants_lines_ = true;
  BlockTable blocks_;

  uint64_t live_with_stack_ = 0;
  uint32_t logged_peak_number_ = 0;
  Ring& sites_;
  Ring& levels_;
  Ring& peak_;
  Ring& failures_;
  IdCache site_ids_;
  // By the addresses in the frames alone, which freed code can pass on. So each sample clears it.
  uint64_t recent_sites_[1024] = {};
};

}  // namespace rankscope
