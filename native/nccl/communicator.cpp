#include "nccl/communicator.h"

namespace rankscope::nccl {
namespace {

constexpr size_t kMostWorks = 1 << 14;

// The counters may have seen it finish, and then it must not go back to unknown.
void mark_unknown(const Call& call) {
  const CollectiveRecord* record = call.log->recent(call.id);
  if (!record || is_open(*record)) {
    call.log->mark(call.id, CollectiveState::kIssued);
  }
}

}  // namespace

Communicator::Ticket Communicator::add_task(const Call& call, std::optional<int> channels) {
  if (works_.empty() || works_.back().call.id != call.id || works_.back().call.log != call.log) {
    if (works_.size() == kMostWorks) drop_oldest();
    works_.push_back({call});
  }
  Work& work = works_.back();
  work.channels += channels.value_or(0);
  work.counted &= channels.value_or(0) > 0;
  update(work);
  return first_ticket_ + works_.size() - 1;
}

void Communicator::start_channel(Ticket ticket) {
  Work* work = find(ticket);
  if (!work) return;
  ++work->started;
  update(*work);
  if (!reports_channels_) {
    reports_channels_ = true;
    while (Work* later = find(++ticket)) update(*later);
  }
}

void Communicator::stop_channel(Ticket ticket) {
  Work* work = find(ticket);
  if (!work) return;
  ++work->stopped;
  update(*work);
  if (work->state != CollectiveState::kDone) return;
  // A communicator runs its launches in order, and a stop can go missing.
  for (const uint64_t launch = work->call.launch; works_[0].call.launch < launch;) {
    works_[0].call.log->mark_done_earlier(works_[0].call.id);
    works_[0].state = CollectiveState::kDone;
    drop_oldest();
  }
}

void Communicator::abandon() {
  while (!works_.empty()) drop_oldest();
}

Communicator::Work* Communicator::find(Ticket ticket) {
  return ticket - first_ticket_ < works_.size() ? &works_[ticket - first_ticket_] : nullptr;
}

void Communicator::update(Work& work) {
  CollectiveState state = CollectiveState::kIssued;
  if (work.started) {
    const bool all_stopped = work.stopped >= std::max(work.started, work.channels);
    state = all_stopped ? CollectiveState::kDone : CollectiveState::kStarted;
  } else if (work.counted && reports_channels_) {
    // Some kernels report no channels at all. Their silence must not read as a wait.
    state = CollectiveState::kQueued;
  }
  if (state != work.state) work.call.log->mark(work.call.id, work.state = state);
}

void Communicator::drop_oldest() {
  if (is_open(works_[0].state)) mark_unknown(works_[0].call);
  works_.pop_front();
  ++first_ticket_;
}

}  // namespace rankscope::nccl
