#include "recorder/collective_log.h"

#include <algorithm>

namespace rankscope {
namespace {

const std::string kColumns =
    "issued:tick,start:tick,end:tick,seq:i8,group:u4,call:u4,stack:stack,step:i4,thread:u4,"
    "peer:i4,tag:i4,op:u1,state:u1,flags:u2";

// A job that tags each message anew would otherwise grow the counters for ever.
constexpr size_t kMostMessageCounters = 1 << 16;

// Word by word, since the backend's thread may be marking it.
CollectiveRecord copy_while_marked(const CollectiveRecord& record) {
  uint64_t words[sizeof record / 8];
  for (size_t index = 0; index < std::size(words); ++index) {
    words[index] = load_relaxed(reinterpret_cast<const uint64_t*>(&record)[index]);
  }
  CollectiveRecord copy;
  std::memcpy(&copy, words, sizeof copy);
  return copy;
}

}  // namespace

CollectiveLog::CollectiveLog(Recorder& owner)
    : recorder(owner),
      calls(owner.file.ring({"calls", sizeof(TextChunk), 1 << 13, ""})),
      ring_(owner.file.ring({"collectives", sizeof(CollectiveRecord), 1 << 14, kColumns})),
      overdue_(owner.file.ring({"overdue", sizeof(Overdue), 1 << 8, kColumns + ",id:u8"})),
      groups_(owner.file.ring({"groups", sizeof(GroupRecord), 1 << 12,
                               "issued:i8,started:i8,completed:i8,origin:i8,origins:u8",
                               SectionKind::kKept})) {}

RecordId CollectiveLog::add_group() { return groups_.push(GroupRecord{0, -1, -1, 0, 0}); }

void CollectiveLog::join_group(RecordId id, int64_t origin) {
  const std::lock_guard lock(mutex_);
  if (auto* group = groups_.find<GroupRecord>(id)) {
    origin = std::max(origin, group->issued);
    if (origin == group->issued) return;  // nothing was missed
    store_relaxed(group->origins, mix(group->origins, origin));
    store_relaxed(group->origin, origin);
    store_relaxed(group->issued, origin);
  }
}

int64_t* CollectiveLog::counter_of(const CollectiveRecord& record) {
  if (record.flags & CollectiveRecord::kCaptured) return nullptr;
  if (record.op != CollectiveRecord::kSend && record.op != CollectiveRecord::kRecv) {
    auto* group = groups_.find<GroupRecord>(record.group);
    return group ? &group->issued : nullptr;
  }
  const std::tuple channel{record.group, record.op, record.peer, record.tag};
  const bool fits = message_counts_.size() < kMostMessageCounters || message_counts_.count(channel);
  return fits ? &message_counts_[channel] : nullptr;
}

RecordId CollectiveLog::issue(CollectiveRecord record) {
  const std::lock_guard lock(mutex_);
  return append(record);
}

RecordId CollectiveLog::issue_together(const std::vector<CollectiveRecord>& records) {
  const std::lock_guard lock(mutex_);
  RecordId id = 0;
  for (const CollectiveRecord& record : records) id = append(record);
  return id;
}

RecordId CollectiveLog::append(CollectiveRecord record) {
  int64_t* counter = counter_of(record);
  record.seq = counter ? *counter + 1 : -1;
  record.step = recorder.step();
  record.thread = this_thread();
  record.issued = now();
  if (ring_.head() >= ring_.capacity()) rescue_if_open(ring_.head() + 1 - ring_.capacity());
  const RecordId id = ring_.push(record);
  if (counter) store_relaxed(*counter, record.seq);
  add_relaxed(recorder.header().activity, 1);
  return id;
}

void CollectiveLog::withdraw(RecordId id) {
  const std::lock_guard lock(mutex_);
  CollectiveRecord* record = find(id);
  if (!record) return;
  if (int64_t* counter = counter_of(*record); counter && *counter == record->seq) {
    store_relaxed(*counter, record->seq - 1);
    store_relaxed(record->seq, -1);
  }
  mark(id, CollectiveState::kFailed);
}

void CollectiveLog::retire_unobserved() {
  const std::lock_guard lock(mutex_);
  const RecordId head = ring_.head();
  for (RecordId id = head; id > last_retired_ && head - id < ring_.capacity(); --id) {
    auto* record = ring_.find<CollectiveRecord>(id);
    if (!record || record->flags & CollectiveRecord::kOnDevice) continue;
    auto issued = static_cast<uint8_t>(CollectiveState::kIssued);
    __atomic_compare_exchange_n(&record->state, &issued,
                                static_cast<uint8_t>(CollectiveState::kRetired), false,
                                __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  }
  last_retired_ = head;
}

void CollectiveLog::mark(RecordId id, CollectiveState state) {
  CollectiveRecord* record = find(id);
  if (!record) return;
  const bool ends = state == CollectiveState::kDone || state == CollectiveState::kFailed;
  if (state == CollectiveState::kStarted && !load_relaxed(record->start)) {
    store_relaxed(record->start, now());
  }
  store_relaxed(record->end, ends ? now() : 0);
  store_release(record->state, state);
  if (ends) add_relaxed(recorder.header().activity, 1);
}

void CollectiveLog::mark_done_earlier(RecordId id) {
  auto* record = ring_.find<CollectiveRecord>(id);
  if (!record) return mark(id, CollectiveState::kDone);  // it may be among the overdue
  if (CollectiveState{load_relaxed(record->state)} != CollectiveState::kFailed) {
    store_release(record->state, CollectiveState::kDone);
  }
}

void CollectiveLog::change_flags(RecordId id, uint16_t set, uint16_t clear) {
  if (auto* record = ring_.find<CollectiveRecord>(id)) {
    store_release(record->flags, (load_relaxed(record->flags) | set) & ~clear);
  }
}

void CollectiveLog::reach_on_device(RecordId id, Tick time) {
  if (CollectiveRecord* record = find(id)) {
    store_relaxed(record->start, std::max(time, record->issued));
  }
}

bool CollectiveLog::start_on_device(RecordId id, Tick earliest) {
  CollectiveRecord* record = find(id);
  if (!record) return true;
  const Tick reached = load_relaxed(record->start);
  if (!reached) return !(load_relaxed(record->flags) & CollectiveRecord::kMarked);
  if (earliest > reached) store_relaxed(record->start, earliest);
  if (CollectiveState{load_relaxed(record->state)} < CollectiveState::kStarted) {
    store_release(record->state, CollectiveState::kStarted);
  }
  return true;
}

void CollectiveLog::finish_on_device(RecordId id, Tick time) {
  CollectiveRecord* record = find(id);
  // An abort also ends the kernels of the calls that it gave up.
  if (!record || CollectiveState{load_relaxed(record->state)} > CollectiveState::kDone) return;
  store_relaxed(record->end, std::max(time, load_relaxed(record->start)));
  store_release(record->state, CollectiveState::kDone);
}

void CollectiveLog::set_progress(RecordId id, int64_t started, int64_t completed) {
  if (auto* group = groups_.find<GroupRecord>(id)) {
    if (completed != load_relaxed(group->completed)) add_relaxed(recorder.header().activity, 1);
    store_relaxed(group->started, started);
    store_relaxed(group->completed, completed);
  }
}

CollectiveRecord* CollectiveLog::find(RecordId id) const {
  if (auto* record = ring_.find<CollectiveRecord>(id)) return record;
  const uint64_t head = overdue_.head();
  for (uint64_t back = 0; back < std::min(head, overdue_.capacity()); ++back) {
    auto* overdue = overdue_.find<Overdue>(head - back);
    if (overdue && load_relaxed(overdue->id) == id) return &overdue->record;
  }
  return nullptr;
}

void CollectiveLog::rescue_if_open(RecordId id) {
  const auto* record = ring_.find<CollectiveRecord>(id);
  if (!record || !is_open(*record)) return;
  auto* copy = overdue_.find<Overdue>(overdue_.push(Overdue{copy_while_marked(*record), id}));
  // If it ended while we copied it, the copy must not stay open for ever.
  if (copy && !is_open(*record)) {
    store_relaxed(copy->record.end, load_relaxed(record->end));
    store_release(copy->record.state, load_relaxed(record->state));
  }
}

}  // namespace rankscope
