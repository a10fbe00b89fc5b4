#include "nccl/counters.h"

#include <dlfcn.h>

#include <condition_variable>
#include <deque>
#include <stdexcept>

#include "recorder/background_thread.h"

namespace rankscope::nccl {
namespace {

constexpr std::chrono::milliseconds kPeriod{100};  // that of torch's watchdog
constexpr size_t kMostOpen = 1 << 14;
constexpr int64_t kUnknown = -1;

struct OpenCall {
  RecordId id;
  int64_t seq;
  int64_t number;
};

struct Group {
  uint64_t backend;
  int64_t completed_seq;
  std::deque<OpenCall> open;
};

struct Reading {
  int64_t enqueued, started, completed;
};

struct Counters {
  std::mutex reading;  // held throughout a reading, and taken before `mutex`
  std::mutex mutex;
  std::condition_variable wake;
  CollectiveLog* log = nullptr;
  StatusDump dump = nullptr;
  std::map<RecordId, Group> groups;
  std::map<RecordId, NumberSource> number_sources;
  bool paused = false;
  uint64_t generation = 0;  // a thread ends once this is no longer its own
};

Counters& counters() {
  static Counters* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { new (instance) Counters; });
    return new Counters;
  }();
  return *instance;
}

int64_t number_at(std::string_view object, std::string_view key) {
  const size_t at = object.find(key);
  if (at == object.npos) return kUnknown;
  const size_t digits = object.find_first_of("-0123456789", at);
  return digits == object.npos ? kUnknown : std::strtoll(object.data() + digits, nullptr, 10);
}

// From {..., "pg_status":{"0":{"last_completed_collective":"7", ...}, ...}}
std::string_view status_of(std::string_view json, uint64_t backend) {
  const size_t at = json.find('"' + std::to_string(backend) + "\":{", json.rfind("\"pg_status\":"));
  return at == json.npos ? std::string_view{} : json.substr(at, json.find('}', at) - at);
}

Reading reading_of(std::string_view json, uint64_t backend) {
  const std::string_view object = status_of(json, backend);
  return {number_at(object, "last_enqueued"), number_at(object, "last_started"),
          number_at(object, "last_completed")};
}

void apply(CollectiveLog& log, RecordId id, Group& group, const Reading& reading) {
  // A send from before the recording can have left a number of its own sequence there.
  const bool plausible = reading.completed <= reading.enqueued;
  for (; plausible && !group.open.empty() && group.open[0].number <= reading.completed;
       group.open.pop_front()) {
    log.mark_done_earlier(group.open[0].id);
    group.completed_seq = group.open[0].seq;
  }
  // With TORCH_NCCL_BLOCKING_WAIT, or in a batch that is still open, the watchdog has not got it.
  const bool watched = group.open.empty() || group.open[0].number <= reading.enqueued;
  if (!plausible || !watched) return log.set_progress(id, kUnknown, kUnknown);
  // Starts are only counted with TORCH_NCCL_ENABLE_TIMING.
  const bool counts_starts = reading.started >= 0 && reading.started >= reading.completed;
  int64_t started_seq = counts_starts ? group.completed_seq : kUnknown;
  for (const OpenCall& call : group.open) {
    if (call.number > reading.started) break;
    started_seq = call.seq;
  }
  log.set_progress(id, started_seq, group.completed_seq);
}

// The caller holds `state.reading`.
void take_reading(Counters& state) {
  std::unique_lock lock(state.mutex);
  bool any_open = false;
  for (const auto& [id, group] : state.groups) any_open |= !group.open.empty();
  if (!any_open || state.paused) return;
  std::string json;
  lock.unlock();
  try {
    json = state.dump(false, false);
  } catch (const std::exception&) {  // an empty reading makes everything open unknown
  }
  lock.lock();
  for (auto& [id, group] : state.groups) {
    if (!group.open.empty()) apply(*state.log, id, group, reading_of(json, group.backend));
  }
}

void poll(Counters& state, uint64_t generation) {
  std::unique_lock reading(state.reading);
  while (!state.wake.wait_for(reading, kPeriod, [&] { return state.generation != generation; })) {
    take_reading(state);
  }
}

void forget_progress(Counters& state) {
  for (const auto& [id, group] : state.groups) state.log->set_progress(id, kUnknown, kUnknown);
}

// The caller holds `state.mutex`.
bool add_open_call(Counters& state, RecordId id, uint64_t backend, int64_t number) {
  const CollectiveRecord* record = state.log ? state.log->recent(id) : nullptr;
  if (!record || record->seq <= 0) return !record;
  Group& group =
      state.groups.try_emplace(record->group, Group{backend, record->seq - 1, {}}).first->second;
  if (group.open.size() == kMostOpen) group.open.pop_front();
  group.open.push_back({id, record->seq, number});
  return true;
}

}  // namespace

StatusDump find_status_dump() {
  void* handle = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  void* found = handle ? dlsym(handle, "_ZN4c10d20dump_nccl_trace_jsonB5cxx11Ebb") : nullptr;
  if (!found) throw std::runtime_error("this torch does not export its NCCL counters");
  return reinterpret_cast<StatusDump>(found);
}

void start_counters(CollectiveLog& log, StatusDump dump) {
  Counters& state = counters();
  std::scoped_lock lock(state.reading, state.mutex);
  state.log = &log;
  state.dump = dump;
  state.paused = false;
  start_background_thread("rankscope-nccl",
                          [&state, own = ++state.generation] { poll(state, own); });
}

void stop_counters() {
  Counters& state = counters();
  std::lock_guard reading(state.reading);
  take_reading(state);
  std::lock_guard lock(state.mutex);
  forget_progress(state);
  state.groups.clear();
  state.number_sources.clear();
  state.log = nullptr;
  ++state.generation;
  state.wake.notify_all();
}

bool follow_collective(RecordId id, uint64_t backend, int64_t number) {
  Counters& state = counters();
  std::lock_guard lock(state.mutex);
  return add_open_call(state, id, backend, number);
}

void set_number_source(RecordId group, const NumberSource& source) {
  Counters& state = counters();
  std::lock_guard lock(state.mutex);
  state.number_sources[group] = source;
}

void follow_native_call(RecordId id, RecordId group) {
  Counters& state = counters();
  std::lock_guard lock(state.mutex);
  const auto entry = state.number_sources.find(group);
  if (entry == state.number_sources.end()) return;
  const NumberSource& source = entry->second;
  add_open_call(state, id, source.backend, source.last_number(source.object));
}

void abandon_group(RecordId group) {
  Counters& state = counters();
  std::lock_guard reading(state.reading);
  take_reading(state);
  std::lock_guard lock(state.mutex);
  state.number_sources.erase(group);
  if (state.groups.erase(group)) state.log->set_progress(group, kUnknown, kUnknown);
}

void abort_group(RecordId group) {
  Counters& state = counters();
  std::lock_guard reading(state.reading);
  take_reading(state);
  std::lock_guard lock(state.mutex);
  state.number_sources.erase(group);
  const auto entry = state.groups.extract(group);
  if (!entry) return;
  for (const OpenCall& call : entry.mapped().open) {
    const CollectiveRecord* record = state.log->recent(call.id);
    // The watchdog lags, so one that seems open may have finished.
    if (record && CollectiveState{load_relaxed(record->state)} < CollectiveState::kDone) {
      state.log->mark(call.id, CollectiveState::kRetired);
    }
  }
  state.log->set_progress(group, kUnknown, kUnknown);
}

bool is_counted(uint64_t backend) {
  Counters& state = counters();
  std::lock_guard reading(state.reading);
  return !status_of(state.dump(false, false), backend).empty();
}

void pause_counters(bool paused) {
  Counters& state = counters();
  std::lock_guard reading(state.reading);
  if (paused) take_reading(state);
  std::lock_guard lock(state.mutex);
  state.paused = paused;
  if (paused) forget_progress(state);
}

}  // namespace rankscope::nccl
