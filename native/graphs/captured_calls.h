// The collectives that were captured in one graph. Each replay runs them again, unseen by torch.
#pragma once

#include <vector>

#include "recorder/collective_log.h"

namespace rankscope {

// The caller holds the GIL.
class CapturedCalls {
 public:
  explicit CapturedCalls(CollectiveLog& log) : log_(log) {}

  size_t size() const { return calls_.size(); }

  // It keeps a copy, since the graph outlives the ring. Another thread's call is not captured.
  void add(RecordId id) {
    const CollectiveRecord* record = log_.recent(id);
    if (record && record->flags & CollectiveRecord::kCaptured) calls_.push_back(*record);
  }

  void extend(const CapturedCalls& inner) {
    calls_.insert(calls_.end(), inner.calls_.begin(), inner.calls_.end());
  }

  // Returns the id of the last record.
  RecordId issue(uint16_t flags) {
    for (CollectiveRecord& call : calls_) {
      call = {0, 0, 0,         0,        call.group, call.call, call.stack,
              0, 0, call.peer, call.tag, call.op,    0,         flags};
    }
    return log_.issue_together(calls_);
  }

 private:
  CollectiveLog& log_;
  std::vector<CollectiveRecord> calls_;
};

}  // namespace rankscope
