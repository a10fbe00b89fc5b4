#include "allocations/ledger.h"

#include "python/own_frames.h"
#include "python/stacks.h"
#include "recorder/step_log.h"

namespace rankscope {
namespace {

constexpr uint64_t kSiteMask = (uint64_t{1} << Block::kSiteBits) - 1;
constexpr RecordId kSiteWithoutStack = 1;
// Filling such a block takes far longer than finding its stack.
constexpr size_t kLargeBytes = 128 << 10;
// A later step must exceed the peak by this part of it to take its place. Otherwise a few bytes of
// creep would move the peak from a detailed step to one in which small blocks have no stack.
constexpr int64_t kPeakMarginDivisor = 128;

struct Level {
  Tick time;
  int64_t allocated;
  int64_t peak;
  int32_t device;
  int32_t step;
};

struct Peak {
  Tick time;
  int64_t allocated;
  uint32_t number;
  StackId stack;
  int32_t step;
  int32_t device;
};

struct Failure {
  Tick time;
  uint64_t requested;
  int64_t allocated;
  StackId stack;
  int32_t step;
};

constexpr int32_t kHostDevice = -1;  // as in core/model/tables.py

}  // namespace

struct Ledger::Site {
  int64_t bytes;
  int64_t peak_bytes;
  int32_t blocks;
  int32_t peak_blocks;
  uint32_t peak_number;
  int32_t last_step;
  int64_t sampled_bytes;
  int64_t failure_bytes;
  int32_t sampled_blocks;
  int32_t failure_blocks;
  int32_t most_blocks;
  int32_t most_blocks_step;
  StackId stack;
  uint32_t padding;
};

Ledger::Ledger(Recorder& recorder)
    : recorder(recorder),
      sites_(recorder.file.ring(
          {"holders", sizeof(Site), 1 << 14,
           "bytes:i8,peak_bytes:i8,blocks:i4,peak_blocks:i4,peak_number:u4,last_step:i4,"
           "sampled_bytes:i8,failure_bytes:i8,sampled_blocks:i4,failure_blocks:i4,most_blocks:i4,"
           "most_blocks_step:i4,stack:stack",
           SectionKind::kKept})),
      levels_(recorder.file.ring({"memory/host", sizeof(Level), 1 << 13,
                                  "time:tick,allocated:i8,peak:i8,device:i4,step:i4"})),
      peak_(recorder.file.ring({"peaks/host", sizeof(Peak), 1,
                                "time:tick,allocated:i8,number:u4,stack:stack,step:i4,device:i4",
                                SectionKind::kKept})),
      failures_(recorder.file.ring({"out_of_memory", sizeof(Failure), 1 << 4,
                                    "time:tick,requested:u8,allocated:i8,stack:stack,step:i4"})),
      site_ids_(sites_.capacity() * 4) {
  site_of(0);  // also takes the blocks of every stack that finds no room
  peak_.push(Peak{0, 0, 0, 0, 0, kHostDevice});
}

RecordId Ledger::site_of(StackId stack) {
  const uint64_t hash = mix(4, stack);
  if (const auto known = site_ids_.find(hash)) return *known;
  // Two threads may both get here, and the stack then has two rows, which add up.
  Site site{};
  site.stack = stack;
  const RecordId id = std::max(sites_.push(site), kSiteWithoutStack);
  site_ids_.insert(hash, id);
  return id;
}

RecordId Ledger::current_site() {
  const uint64_t hash = hash_of_own_positions();
  uint64_t& recent = recent_sites_[hash % std::size(recent_sites_)];
  const uint64_t known = load_relaxed(recent);
  if (known && (known ^ hash) <= kSiteMask) return known & kSiteMask;
  const RecordId id = site_of(current_stack(recorder));
  store_relaxed(recent, (hash & ~kSiteMask) | id);
  return id;
}

// A peak copies nothing. Each site saves what it held then, just before it first changes again.
void Ledger::save_for_peak(Site& site) {
  if (const uint32_t number = peak_number(); load_relaxed(site.peak_number) != number) {
    store_relaxed(site.peak_bytes, load_relaxed(site.bytes));
    store_relaxed(site.peak_blocks, load_relaxed(site.blocks));
    store_release(site.peak_number, number);
  }
}

void Ledger::change(Site& site, int64_t bytes, int32_t blocks) {
  save_for_peak(site);
  add_relaxed(site.bytes, bytes);
  add_relaxed(site.blocks, blocks);
  add_relaxed(live_with_stack_, bytes * (kCountMask + 1) + blocks);
}

// It holds what the others leave, and is brought up to date only when somebody may look.
void Ledger::update_site_without_stack() {
  Site* site = sites_.find<Site>(kSiteWithoutStack);
  if (!site) return;
  const uint64_t live = load_relaxed(live_), with_stack = load_relaxed(live_with_stack_);
  // Another thread may have added its block to only one of the two so far.
  const auto rest = [](uint64_t all, uint64_t part) { return all - std::min(all, part); };
  save_for_peak(*site);
  store_relaxed(site->bytes, rest(live >> kCountBits, with_stack >> kCountBits));
  store_relaxed(site->blocks, rest(live & kCountMask, with_stack & kCountMask));
}

void Ledger::add(const void* pointer, size_t bytes) {
  const auto size = static_cast<int64_t>(bytes);
  const bool wants_stack = bytes >= kLargeBytes || load_relaxed(wants_lines_) || detailed() ||
                           live_bytes() + size > load_relaxed(next_peak_);
  const RecordId id = wants_stack ? current_site() : kSiteWithoutStack;
  if (!blocks_.insert(pointer, {bytes, static_cast<uint32_t>(id), peak_number()})) {
    sites_.drop();
    return;
  }
  Site* site = id == kSiteWithoutStack ? nullptr : sites_.find<Site>(id);
  if (site) {
    change(*site, size, 1);
    store_relaxed(site->last_step, recorder.step());
  }
  store_relaxed(turnover_, turnover() + size);
  const int64_t live = (add_relaxed(live_, bytes << kCountBits | 1) >> kCountBits) + size;
  if (live > load_relaxed(high_since_level_)) store_relaxed(high_since_level_, live);
  if (live > load_relaxed(next_peak_)) note_peak(live, site ? site->stack : 0);
}

void Ledger::note_peak(int64_t live, StackId stack) {
  update_site_without_stack();
  Peak* peak = peak_.find<Peak>(1);
  if (!peak) return;
  store_relaxed(next_peak_, live);
  store_relaxed(peak->time, now());
  store_relaxed(peak->allocated, live);
  store_relaxed(peak->stack, stack);
  store_relaxed(peak->step, recorder.step());
  store_relaxed(peak->number, add_relaxed(peak_number_, 1) + 1);
}

bool Ledger::remove(const void* pointer) {
  const std::optional<Block> block = blocks_.erase(pointer);
  if (!block) return false;
  add_relaxed(live_, -(block->bytes << kCountBits | 1));
  // In a forked child the dump is blank, so no site is found.
  Site* site = block->site == kSiteWithoutStack ? nullptr : sites_.find<Site>(block->site);
  if (site) change(*site, -static_cast<int64_t>(block->bytes), -1);
  return true;
}

std::optional<std::pair<StackId, bool>> Ledger::look_up(const void* pointer) const {
  const std::optional<Block> block = blocks_.find(pointer);
  const Site* site = block ? sites_.find<Site>(block->site) : nullptr;
  if (!site) return std::nullopt;
  return std::pair(site->stack, block->peaks_before != peak_number());
}

template <class Visit>
void Ledger::each_site(Visit&& visit) {
  const RecordId last = std::min(sites_.head(), sites_.capacity());
  for (RecordId id = 1; id <= last; ++id) {
    if (Site* site = sites_.find<Site>(id)) visit(*site);
  }
}

// Now, because the exception will free the very tensors that filled the memory.
void Ledger::note_failure(size_t requested) {
  update_site_without_stack();
  each_site([](Site& site) {
    store_relaxed(site.failure_bytes, load_relaxed(site.bytes));
    store_relaxed(site.failure_blocks, load_relaxed(site.blocks));
  });
  failures_.push(Failure{now(), requested, live_bytes(), current_stack(recorder), recorder.step()});
}

bool Ledger::log_level() {
  update_site_without_stack();
  const int64_t live = live_bytes(), high = load_relaxed(high_since_level_);
  store_relaxed(high_since_level_, live);
  levels_.push(Level{now(), live, high, kHostDevice, recorder.step()});
  Peak* peak = peak_.find<Peak>(1);
  if (!peak) return false;
  const int64_t highest = load_relaxed(peak->allocated);
  if (high > highest) store_relaxed(peak->allocated, high);
  // Only just after a peak, or creep would raise the bar as fast as it climbs.
  if (load_relaxed(next_peak_) == highest) {
    store_relaxed(next_peak_, highest + highest / kPeakMarginDivisor);
  }
  const uint32_t number = peak_number();
  return std::exchange(logged_peak_number_, number) != number;
}

std::vector<std::pair<StackId, int64_t>> Ledger::sample() {
  for (uint64_t& recent : recent_sites_) store_relaxed(recent, 0);
  std::vector<std::pair<StackId, int64_t>> changes;
  update_site_without_stack();
  each_site([&](Site& site) {
    const int64_t bytes = load_relaxed(site.bytes);
    const int32_t blocks = load_relaxed(site.blocks);
    if (bytes == site.sampled_bytes) return;
    changes.emplace_back(site.stack, bytes - site.sampled_bytes);
    store_relaxed(site.sampled_bytes, bytes);
    store_relaxed(site.sampled_blocks, blocks);
    if (blocks <= site.most_blocks) return;
    store_relaxed(site.most_blocks, blocks);
    store_relaxed(site.most_blocks_step, recorder.step());
  });
  return changes;
}

}  // namespace rankscope
