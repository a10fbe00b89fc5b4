// Access to the record of a collective, for what `CollectiveLog::mark` would get wrong.
#pragma once

#include "recorder/collective_log.h"

namespace rankscope::nccl {

// Null once the record is overwritten.
inline CollectiveRecord* record_of(CollectiveLog& log, RecordId id) {
  return log.recorder.file.ring({"collectives", 0, 0, ""}).find<CollectiveRecord>(id);
}

// It finished, but we learnt that later, so now is not its end.
inline void mark_done_earlier(CollectiveLog& log, RecordId id) {
  CollectiveRecord* record = record_of(log, id);
  if (!record) return log.mark(id, CollectiveState::kDone);  // the log keeps overdue ones apart
  if (load_relaxed(record->state) != static_cast<uint8_t>(CollectiveState::kFailed)) {
    store_release(record->state, CollectiveState::kDone);
  }
}

}  // namespace rankscope::nccl
