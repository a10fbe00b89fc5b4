#include "nccl/plugin.h"

#include <pthread.h>

#include <algorithm>

#include "nccl/abi.h"
#include "nccl/communicator.h"

namespace rankscope::nccl {
namespace {

constexpr int kEventMask = kCollectiveEvent | kMessageEvent | kChannelEvent;
constexpr size_t kLargestBatch = 4096;

// Contexts and handles are numbers, never addresses: NCCL passes them on long after their events.
constexpr int kTicketBits = 44;
constexpr uint64_t kTicketMask = (uint64_t{1} << kTicketBits) - 1;

struct Plugin {
  std::mutex mutex;
  CollectiveLog* log = nullptr;
  bool is_retired = false;
  int* event_mask = nullptr;
  std::map<uint64_t, Communicator> communicators;
  uint64_t contexts = 0;
  uint64_t launches = 0;
};

Plugin& plugin() {
  static Plugin* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { new (instance) Plugin; });
    return new Plugin;
  }();
  return *instance;
}

struct BatchedMessage {
  Call call;
  bool is_send;
  int peer;
};

struct CallingThread {
  std::optional<Call> current;
  std::vector<BatchedMessage> batch;
  bool batch_was_launched = false;
};

thread_local CallingThread calling_thread;

// None on NCCL's own threads, which make the tasks of graph replays and of non-blocking calls.
std::optional<Call> call_behind(const Event& event) {
  CallingThread& thread = calling_thread;
  thread.batch_was_launched = true;
  if (thread.current || event.type != kMessageEvent || !event.message.function) {
    return thread.current;
  }
  const bool is_send = std::string_view(event.message.function) == "Send";
  const auto found = std::find_if(thread.batch.begin(), thread.batch.end(), [&](const auto& one) {
    return one.is_send == is_send && one.peer == event.message.peer;
  });
  if (found == thread.batch.end()) return std::nullopt;
  const Call call = found->call;
  thread.batch.erase(found);
  return call;
}

Communicator* communicator_of(Plugin& state, uint64_t context) {
  const auto found = state.communicators.find(context);
  return found == state.communicators.end() ? nullptr : &found->second;
}

// A failure of ours must never become NCCL's.
template <class Work>
Result locked(Work work) noexcept {
  try {
    Plugin& state = plugin();
    std::lock_guard lock(state.mutex);
    work(state);
  } catch (const std::exception&) {
  }
  return kSuccess;
}

Result init(void** context, int* event_mask, const char*, uint64_t, int, int, int, void*) {
  *context = nullptr;
  return locked([&](Plugin& state) {
    state.event_mask = event_mask;  // one variable for all of NCCL, which it reads at each call
    store_relaxed(*event_mask, state.log ? kEventMask : 0);
    state.communicators[++state.contexts];
    *context = reinterpret_cast<void*>(state.contexts);
  });
}

Result start_event(void* context, void** handle, Event* event) {
  // NCCL 2.27 reports no task of a group that has no handle. This one leads to no communicator.
  *handle = event->type == kGroupEvent ? reinterpret_cast<void*>(1) : nullptr;
  if (!(event->type & kEventMask)) return kSuccess;
  const auto number = reinterpret_cast<uint64_t>(context);
  return locked([&](Plugin& state) {
    Communicator* communicator = communicator_of(state, number);
    if (!communicator) return;
    if (event->type == kChannelEvent) {
      const auto parent = reinterpret_cast<uint64_t>(event->parent);
      if (parent >> kTicketBits != number) return;
      communicator->start_channel(parent & kTicketMask);
      *handle = event->parent;
    } else if (const auto call = call_behind(*event); call && call->log == state.log) {
      std::optional<int> channels;
      if (event->type == kCollectiveEvent) channels = event->collective.channels;
      const uint64_t ticket = communicator->add_task(*call, channels);
      *handle = reinterpret_cast<void*>(number << kTicketBits | ticket);
    }
  });
}

// A task stops when it has been enqueued, which says nothing about the GPU.
Result stop_event(void*) { return kSuccess; }

Result record_state(void* handle, int event_state, void*) {
  if (event_state != kChannelStopped) return kSuccess;
  const auto number = reinterpret_cast<uint64_t>(handle);
  return locked([&](Plugin& state) {
    if (Communicator* communicator = communicator_of(state, number >> kTicketBits)) {
      communicator->stop_channel(number & kTicketMask);
    }
  });
}

Result finalize(void* context) {
  return locked([&](Plugin& state) {
    auto entry = state.communicators.extract(reinterpret_cast<uint64_t>(context));
    if (entry) entry.mapped().abandon();
  });
}

}  // namespace

void set_plugin_log(CollectiveLog* log) {
  locked([&](Plugin& state) {
    for (auto& [number, communicator] : state.communicators) communicator.abandon();
    state.log = state.is_retired ? nullptr : log;
    if (state.event_mask) store_relaxed(*state.event_mask, state.log ? kEventMask : 0);
  });
}

void retire_plugin() {
  locked([](Plugin& state) { state.is_retired = true; });
  set_plugin_log(nullptr);
}

size_t plugin_communicators() {
  size_t count = 0;
  locked([&](Plugin& state) { count = state.contexts; });
  return count;
}

void begin_call(RecordId id, int peer_in_group) {
  CallingThread& thread = calling_thread;
  thread.current.reset();
  locked([&](Plugin& state) {
    const CollectiveRecord* record = state.log ? state.log->recent(id) : nullptr;
    if (!record || record->flags & CollectiveRecord::kCaptured) return;
    const bool is_send = record->op == CollectiveRecord::kSend;
    const bool is_message = is_send || record->op == CollectiveRecord::kRecv;
    if (!is_message || thread.batch_was_launched || thread.batch.size() == kLargestBatch) {
      thread.batch.clear();
    }
    thread.batch_was_launched = false;
    thread.current = {state.log, id,
                      thread.batch.empty() ? ++state.launches : thread.batch[0].call.launch};
    if (is_message) thread.batch.push_back({*thread.current, is_send, peer_in_group});
  });
}

void end_call() { calling_thread.current.reset(); }

}  // namespace rankscope::nccl

const rankscope::nccl::Profiler ncclProfiler_v4 = {"rankscope",
                                                   &rankscope::nccl::init,
                                                   &rankscope::nccl::start_event,
                                                   &rankscope::nccl::stop_event,
                                                   &rankscope::nccl::record_state,
                                                   &rankscope::nccl::finalize};
