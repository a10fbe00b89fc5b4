#include "values/hash_rings.h"

#include <map>
#include <stdexcept>

namespace rankscope::values {
namespace {

constexpr char kRowColumns[] = "step:i4,hash:u4,place:u4,kind:u1,flags:u1,geometry:u2";
constexpr char kSiteColumns[] =
    "stack:stack,name:string,outer:string,module:string,kind:u4,number:u4";

// A dump that was made before `hashes` was asked for has no room set aside for it.
Ring& largest_ring(Recorder& recorder, RingSpec spec) {
  constexpr size_t kSmallest = 1 << 12;
  for (; spec.capacity > kSmallest; spec.capacity /= 2) {
    try {
      return recorder.file.ring(spec);
    } catch (const std::length_error&) {
    }
  }
  return recorder.file.ring(spec);
}

}  // namespace

HashRings& HashRings::of(Recorder& recorder) {
  static auto& all = *new std::map<Recorder*, HashRings*>;
  HashRings*& rings = all[&recorder];
  if (!rings) rings = new HashRings(recorder);
  return *rings;
}

HashRings::HashRings(Recorder& recorder)
    : sites_(largest_ring(
          recorder, {"hash_sites", sizeof(HashSite), 1 << 16, kSiteColumns, SectionKind::kKept})),
      first_(largest_ring(
          recorder, {"hashes/first", sizeof(HashRow), 1 << 18, kRowColumns, SectionKind::kKept})),
      newest_(largest_ring(recorder, {"hashes/newest", sizeof(HashRow), 1 << 19, kRowColumns})) {}

uint32_t HashRings::number_of(HashSite site) {
  const uint64_t key =
      mix(mix(mix(site.kind + 1, site.stack), uint64_t{site.name} << 32 | site.outer_name),
          site.module);
  const std::lock_guard lock(mutex_);
  if (const auto known = site_numbers_.find(key); known != site_numbers_.end())
    return known->second;
  site.number = site_numbers_.size() + 1;
  return sites_.push(site) ? site_numbers_[key] = site.number : 0;
}

void HashRings::begin_step(int32_t step) {
  const std::lock_guard lock(mutex_);
  step_ = step;
  rows_in_step_ = 0;
  push({0, 0, 0, RowKind::kStepBegins, 0, 0});
}

// With the count, a reader can tell a whole step from one whose middle was overwritten.
void HashRings::end_step() {
  const std::lock_guard lock(mutex_);
  push({0, rows_in_step_, 0, RowKind::kStepEnds, 0, 0});
}

void HashRings::write(const std::vector<TicketedRow>& rows) {
  const std::lock_guard lock(mutex_);
  for (const auto& [row, ticket] : rows) {
    const auto written = push(row);
    if (ticket) awaited_[ticket] = written;
  }
}

void HashRings::deliver(uint64_t ticket, uint32_t hash) {
  const std::lock_guard lock(mutex_);
  const auto entry = awaited_.extract(ticket);
  HashRow* row = entry ? entry.mapped().first->find<HashRow>(entry.mapped().second) : nullptr;
  if (!row) return;
  store_relaxed(row->hash, hash);
  store_release(row->flags, static_cast<uint8_t>(row->flags & ~kUnknown));
}

std::pair<Ring*, RecordId> HashRings::push(HashRow row) {
  row.step = step_;
  ++rows_in_step_;
  Ring& ring = first_.head() < first_.capacity() ? first_ : newest_;
  return {&ring, ring.push(row)};
}

}  // namespace rankscope::values
