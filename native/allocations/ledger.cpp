#include "allocations/ledger.h"

#include "python/own_frames.h"
#include "python/stacks.h"

namespace rankscope {
namespace {

constexpr int kSiteBits = 20;  // of a block's word; the others hold its size
constexpr uint64_t kSiteMask = (uint64_t{1} << kSiteBits) - 1;

struct Level {
  Tick time;
  int64_t allocated;
  int32_t device;
  int32_t step;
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
  int64_t sampled_bytes;
  int64_t failure_bytes;
  int32_t blocks;
  int32_t sampled_blocks;
  int32_t failure_blocks;
  StackId stack;
};

Ledger::Ledger(Recorder& recorder)
    : recorder(recorder),
      sites_(recorder.file.ring({"holders", sizeof(Site), 1 << 14,
                                 "bytes:i8,sampled_bytes:i8,failure_bytes:i8,blocks:i4,"
                                 "sampled_blocks:i4,failure_blocks:i4,stack:stack",
                                 SectionKind::kKept})),
      levels_(recorder.file.ring(
          {"memory/host", sizeof(Level), 1 << 13, "time:tick,allocated:i8,device:i4,step:i4"})),
      failures_(recorder.file.ring({"out_of_memory", sizeof(Failure), 1 << 4,
                                    "time:tick,requested:u8,allocated:i8,stack:stack,step:i4"})),
      site_ids_(sites_.capacity() * 4) {
  site_of(0);  // takes the blocks of every stack that finds no room
}

RecordId Ledger::site_of(StackId stack) {
  const uint64_t hash = mix(4, stack);
  if (const auto known = site_ids_.find(hash)) return *known;
  // Two threads may both get here, and the stack then has two rows, which add up.
  const RecordId id = sites_.push(Site{0, 0, 0, 0, 0, 0, stack});
  site_ids_.insert(hash, id ? id : 1);
  return id ? id : 1;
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

void Ledger::add(const void* block, size_t bytes) {
  const RecordId id = current_site();
  Site* site = sites_.find<Site>(id);
  if (!site || bytes >> (64 - kSiteBits) || !blocks_.insert(block, bytes << kSiteBits | id)) {
    sites_.drop();
    return;
  }
  add_relaxed(site->bytes, bytes);
  add_relaxed(site->blocks, 1);
  add_relaxed(live_bytes_, bytes);
}

bool Ledger::remove(const void* block) {
  const uint64_t word = blocks_.erase(block);
  // In a forked child the dump is blank, so no site is found.
  if (Site* site = sites_.find<Site>(word & kSiteMask)) {
    const auto bytes = static_cast<int64_t>(word >> kSiteBits);
    add_relaxed(site->bytes, -bytes);
    add_relaxed(site->blocks, -1);
    add_relaxed(live_bytes_, -bytes);
  }
  return word;
}

StackId Ledger::stack_of(const void* block) const {
  const Site* site = sites_.find<Site>(blocks_.find(block) & kSiteMask);
  return site ? site->stack : 0;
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
  each_site([](Site& site) {
    store_relaxed(site.failure_bytes, load_relaxed(site.bytes));
    store_relaxed(site.failure_blocks, load_relaxed(site.blocks));
  });
  failures_.push(Failure{now(), requested, live_bytes(), current_stack(recorder), recorder.step()});
}

void Ledger::log_level() { levels_.push(Level{now(), live_bytes(), kHostDevice, recorder.step()}); }

std::vector<std::pair<StackId, int64_t>> Ledger::sample() {
  for (uint64_t& recent : recent_sites_) store_relaxed(recent, 0);
  std::vector<std::pair<StackId, int64_t>> changes;
  each_site([&](Site& site) {
    const int64_t bytes = load_relaxed(site.bytes);
    if (bytes == site.sampled_bytes) return;
    changes.emplace_back(site.stack, bytes - site.sampled_bytes);
    store_relaxed(site.sampled_bytes, bytes);
    store_relaxed(site.sampled_blocks, load_relaxed(site.blocks));
  });
  return changes;
}

}  // namespace rankscope
