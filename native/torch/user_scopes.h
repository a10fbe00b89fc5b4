// Observes torch's user scopes. Most become spans. Those that a backend opens for its work tell us
// when a collective really starts and ends.
#pragma once

#include "recorder/collective_log.h"

namespace rankscope {

// The caller serialises these. They throw std::runtime_error if torch lacks a symbol.
void start_user_scopes();
void stop_user_scopes();

// From `begin` to `end`, the scopes of work that this thread hands to a backend belong to `id`.
struct HandOver {
  static HandOver begin(CollectiveLog& log, RecordId id, uint16_t flags);
  void end(bool raised) const;

  CollectiveLog* log;
  RecordId id;
  bool pushed;
};

}  // namespace rankscope
