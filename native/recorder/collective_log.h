// The collectives of one dump, their sequence numbers, and those that outlive the ring unfinished.
#pragma once

#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "recorder/recorder.h"

namespace rankscope {

enum class CollectiveState : uint8_t {  // as in core/model/collectives.py
  kIssued,
  kUnfinished,
  kQueued,
  kStarted,
  kDone,
  kFailed,
  kRetired,
};

inline bool is_open(CollectiveState state) {
  return state == CollectiveState::kQueued || state == CollectiveState::kStarted;
}

struct CollectiveRecord {
  static constexpr uint8_t kSend = 11, kRecv = 12;
  // As CollectiveFlag in core/model/collectives.py.
  static constexpr uint16_t kCaptured = 1, kCoalesced = 2, kOnDevice = 4, kInCall = 8;
  static constexpr uint16_t kMarked = 16, kEndMarked = 32, kHoldsStream = 64, kFollowed = 128;

  Tick issued;
  Tick start;
  Tick end;
  int64_t seq;
  uint32_t group;
  uint32_t call;
  StackId stack;
  int32_t step;
  uint32_t thread;
  int32_t peer;
  int32_t tag;
  uint8_t op;
  uint8_t state;
  uint16_t flags;
};

inline bool is_open(const CollectiveRecord& record) {
  return is_open(CollectiveState{load_relaxed(record.state)});
}

struct GroupRecord {
  int64_t issued;
  int64_t started;    // -1 unless a source learns it from the backend
  int64_t completed;  // likewise
  int64_t origin;     // the sequence number at which the recording last joined the group
  uint64_t origins;   // a hash of all such numbers
};

class CollectiveLog {
 public:
  explicit CollectiveLog(Recorder& recorder);

  // Any thread may call these, but no signal handler.
  RecordId add_group();
  void join_group(RecordId group, int64_t origin);
  RecordId issue(CollectiveRecord record);  // assigns its time, step, thread and sequence number
  void withdraw(RecordId id);               // the call raised, so the peers never saw it
  // Their ids are consecutive. Returns the last.
  RecordId issue_together(const std::vector<CollectiveRecord>& records);
  // For when starts are observed again. A call on the host that has none by now may have had it
  // unobserved, and would otherwise seem to be queued for ever.
  void retire_unobserved();

  // These take no lock.
  RecordId newest() const { return ring_.head(); }
  void mark(RecordId id, CollectiveState state);
  // It finished, but we learnt that later, so now is not its end.
  void mark_done_earlier(RecordId id);
  void change_flags(RecordId id, uint16_t set, uint16_t clear);
  // From the device's marks. The stream that issued it got there; the backend's stream, which
  // finished its previous call at `earliest`, began it; and it ended. The second says if it has.
  void reach_on_device(RecordId id, Tick time);
  bool start_on_device(RecordId id, Tick earliest);
  void finish_on_device(RecordId id, Tick time);
  void set_progress(RecordId group, int64_t started, int64_t completed);
  // Null once the ring has overwritten it, even if it is kept as overdue.
  const CollectiveRecord* recent(RecordId id) const { return ring_.find<CollectiveRecord>(id); }

  Recorder& recorder;
  Ring& calls;

 private:
  struct Overdue {
    CollectiveRecord record;
    RecordId id;
  };

  RecordId append(CollectiveRecord record);
  int64_t* counter_of(const CollectiveRecord& record);
  CollectiveRecord* find(RecordId id) const;
  void rescue_if_open(RecordId id);

  Ring& ring_;
  Ring& overdue_;
  Ring& groups_;
  std::mutex mutex_;
  RecordId last_retired_ = 0;
  std::map<std::tuple<uint32_t, uint8_t, int32_t, int32_t>, int64_t> message_counts_;
};

}  // namespace rankscope
