// The time for which the host is inside a backend, handing it one collective.
#pragma once

#include "device/progress.h"
#include "torch/user_scopes.h"

namespace rankscope {

// On a device, both may block while the launch queue is full, so call them without the GIL.
class BackendCall {
 public:
  BackendCall(CollectiveLog& log, RecordId id, uint16_t flags)
      : calls_{&log, id, id}, flags_(flags), hand_over_(HandOver::begin(log, id, flags)) {
    if (!(flags & CollectiveRecord::kOnDevice) || flags & CollectiveRecord::kCaptured) return;
    log.change_flags(id, CollectiveRecord::kInCall, 0);
    if (flags & CollectiveRecord::kFollowed && (progress_ = DeviceProgress::current())) {
      progress_->begin_calls(calls_);
    }
  }

  bool marks_device() const { return progress_; }

  void end(bool raised) const {
    hand_over_.end(raised);
    // A batch is launched when it is closed, so a mark here would stand before its kernel.
    if (progress_ && !raised && !(flags_ & CollectiveRecord::kCoalesced)) {
      progress_->end_backend_calls(calls_);
    }
    calls_.log->change_flags(calls_.first, 0, CollectiveRecord::kInCall);
  }

 private:
  CallRange calls_;
  uint16_t flags_;
  HandOver hand_over_;
  DeviceProgress* progress_ = nullptr;
};

}  // namespace rankscope
