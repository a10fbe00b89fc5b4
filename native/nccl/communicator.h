// Follows the calls of one NCCL communicator through the starts and stops of their channels.
#pragma once

#include <deque>
#include <optional>

#include "recorder/collective_log.h"

namespace rankscope::nccl {

struct Call {
  CollectiveLog* log;
  RecordId id;
  uint64_t launch;  // calls that NCCL launches together have the same, and later ones a greater one
};

class Communicator {
 public:
  using Ticket = uint64_t;  // from 1

  // One call may make several tasks. NCCL does not tell how many channels a message uses.
  Ticket add_task(const Call& call, std::optional<int> channels);
  void start_channel(Ticket ticket);
  void stop_channel(Ticket ticket);
  // Nothing more will be reported, so nothing may stay open.
  void abandon();

 private:
  struct Work {
    Call call;
    int channels = 0, started = 0, stopped = 0;
    bool counted = true;
    CollectiveState state = CollectiveState::kIssued;
  };

  Work* find(Ticket ticket);
  void update(Work& work);
  void drop_oldest();

  std::deque<Work> works_;
  Ticket first_ticket_ = 1;
  bool reports_channels_ = false;
};

}  // namespace rankscope::nccl
