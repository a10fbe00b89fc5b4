#include "cupti/activity_log.h"

#include <algorithm>
#include <cstdio>

namespace rankscope::cupti {
namespace {

struct HostCall {
  uint64_t start;
  uint64_t end;
  uint32_t correlation;
  uint32_t thread;
  StringId name;
  uint32_t result;
};

struct ClockAnchor {
  uint64_t device;
  Tick before;
  Tick after;
  uint64_t events;  // the heads of the two rings, which tell when each record was delivered
  uint64_t calls;
};

struct Window {
  Tick opened;
  Tick closed;
  Tick ended;
  uint64_t events_at_close;  // an event between these two that has no launch is not the window's
  uint64_t events_at_end;
  int32_t step;
  uint32_t cause;
};

constexpr std::string_view kRecordedCalls[] = {
    "Launch",      "Memcpy", "Memset", "Synchronize", "WaitEvent",
    "EventRecord", "Malloc", "Alloc",  "Free",        "GraphInstantiate"};
constexpr std::string_view kChattyCalls[] = {
    "GetDevice",   "SetDevice",      "LastError",     "Query",
    "IsCapturing", "GetAttribute",   "CtxGetCurrent", "PrimaryCtxGetState",
    "Occupancy",   "GetCaptureInfo", "Priority"};

// As torch.profiler spells them, so that a dump can be compared with a trace.
constexpr const char* kDirections[] = {"Unknown", "HtoD", "DtoH", "HtoA", "AtoH", "AtoA",
                                       "AtoD",    "DtoA", "DtoD", "HtoH", "PtoP"};
constexpr const char* kMemories[] = {"Unknown", "Pageable", "Pinned",        "Device",
                                     "Array",   "Managed",  "Device Static", "Managed Static"};
constexpr const char* kSyncs[] = {"Unknown Sync", "Event Sync", "Stream Wait Event", "Stream Sync",
                                  "Context Sync"};

template <size_t kCount>
bool mentions(std::string_view name, const std::string_view (&words)[kCount]) {
  return std::any_of(words, words + kCount,
                     [&](std::string_view word) { return name.find(word) != name.npos; });
}

template <class Table>
size_t index_in(const Table& table, size_t value) {
  return value < std::size(table) ? value : 0;
}

template <class Specific>
const Specific& as(const Record* record) {
  return *reinterpret_cast<const Specific*>(record);
}

template <class Work>
DeviceEvent event_of(const Work& work, DeviceKind kind, StringId name, uint64_t bytes) {
  const uint16_t graph = work.graph ? (work.graph - 1) % 0xffff + 1 : 0;
  return {work.start,  work.end, bytes, work.correlation,
          work.stream, name,     graph, static_cast<uint8_t>(work.device),
          kind};
}

// Kernel names are long, and records share them. CUPTI does not say how long a name lives, so its
// address identifies it only within one buffer.
class KernelNames {
 public:
  explicit KernelNames(StringTable& strings) : strings_(strings) {}

  StringId id_of(const char* name) {
    auto& [address, id] = known_[mix(0, reinterpret_cast<uintptr_t>(name)) % known_.size()];
    if (address != name) {
      address = name;
      id = name ? strings_.intern(name) : 0;
    }
    return id;
  }

 private:
  StringTable& strings_;
  std::array<std::pair<const char*, StringId>, 1024> known_{};
};

Status& add_status(Recorder& recorder) {
  Ring& ring =
      recorder.file.ring({"gpu_status", sizeof(Status), 1,
                          "began:tick,dropped_records:u8,discarded_buffers:u8,"
                          "unreturned_buffers:u8,silent_steps:u8,error:u4,timing_lost:u4"});
  return *ring.find<Status>(ring.push(Status{now(), 0, 0, 0, 0, 0, 0}));
}

}  // namespace

ActivityLog::ActivityLog(Recorder& owner, const Library& library)
    : recorder(owner),
      status(add_status(owner)),
      library_(library),
      events_(owner.file.ring({"gpu_events", sizeof(DeviceEvent), 1 << 16,
                               "start:i8,end:i8,bytes:i8,correlation:u4,stream:i4,name:string,"
                               "graph:u2,device:u1,kind:u1"})),
      calls_(owner.file.ring({"gpu_calls", sizeof(HostCall), 1 << 16,
                              "start:i8,end:i8,correlation:u4,thread:u4,name:string,result:u4"})),
      anchors_(owner.file.ring({"gpu_anchors", sizeof(ClockAnchor), 1 << 13,
                                "device:i8,before:tick,after:tick,events:u8,calls:u8"})),
      windows_(owner.file.ring({"gpu_windows", sizeof(Window), 1 << 10,
                                "opened:tick,closed:tick,ended:tick,events_at_close:u8,"
                                "events_at_end:u8,step:i4,cause:u4"})),
      driver_names_(read_call_names(Domain::kDriver)),
      runtime_names_(read_call_names(Domain::kRuntime)),
      memset_name_(owner.strings.intern("Memset (Device)")) {
  std::transform(std::begin(kSyncs), std::end(kSyncs), sync_names_.begin(),
                 [&](const char* name) { return owner.strings.intern(name); });
}

void ActivityLog::decode(uint8_t* buffer, size_t valid_bytes) {
  KernelNames kernel_names(recorder.strings);
  uint64_t untimed = untimed_streak_;
  // Only CUPTI knows the size of each record.
  for (Record* record = nullptr; library_.next_record(buffer, valid_bytes, &record) == kSuccess;) {
    switch (record->kind) {
      case Kind::kKernel: {
        const auto& kernel = as<KernelRecord>(record);
        events_.push(event_of(kernel, DeviceKind::kKernel, kernel_names.id_of(kernel.name), 0));
        untimed = kernel.end ? 0 : untimed + 1;
        break;
      }
      case Kind::kCopy: {
        const auto& copy = as<TransferRecord>(record);
        events_.push(event_of(copy, DeviceKind::kCopy, name_of_copy(copy), copy.bytes));
        break;
      }
      case Kind::kPeerCopy: {
        const auto& copy = as<PeerCopyRecord>(record);
        events_.push(event_of(copy, DeviceKind::kCopy, name_of_copy(copy), copy.bytes));
        break;
      }
      case Kind::kMemset: {
        const auto& fill = as<TransferRecord>(record);
        events_.push(event_of(fill, DeviceKind::kMemset, memset_name_, fill.bytes));
        break;
      }
      case Kind::kSync: {
        const auto& sync = as<SyncRecord>(record);
        events_.push(DeviceEvent{sync.start, sync.end, 0, sync.correlation, sync.stream,
                                 sync_names_[index_in(kSyncs, sync.type)], 0, 0,
                                 DeviceKind::kSync});
        break;
      }
      case Kind::kDriverCall:
        add_call(as<CallRecord>(record), Domain::kDriver);
        break;
      case Kind::kRuntimeCall:
        add_call(as<CallRecord>(record), Domain::kRuntime);
        break;
    }
  }
  untimed_streak_ = untimed;
}

void ActivityLog::add_anchor() {
  // The narrowest of a few, since the thread may be descheduled in the middle of one.
  ClockAnchor best{};
  for (int attempt = 0; attempt < 3; ++attempt) {
    ClockAnchor anchor{0, 0, 0, events_.head(), calls_.head()};
    anchor.before = now();
    if (library_.get_timestamp(&anchor.device) != kSuccess) return;
    anchor.after = now();
    if (!attempt || anchor.after - anchor.before < best.after - best.before) best = anchor;
  }
  anchors_.push(best);
}

RecordId ActivityLog::open_window() {
  return windows_.push(Window{now(), 0, 0, 0, 0, recorder.step(), 0});
}

void ActivityLog::close_window(RecordId id, WindowEnd cause) {
  if (auto* window = windows_.find<Window>(id)) {
    store_relaxed(window->events_at_close, events_.head());
    store_relaxed(window->step, recorder.step());
    store_relaxed(window->cause, static_cast<uint32_t>(cause));
    store_release(window->closed, now());
  }
}

void ActivityLog::end_window(RecordId id) {
  if (auto* window = windows_.find<Window>(id)) {
    store_relaxed(window->events_at_end, events_.head());
    store_release(window->ended, now());
  }
}

ActivityLog::CallNames ActivityLog::read_call_names(Domain domain) {
  CallNames names;
  for (uint32_t function = 1; function < names.recorded.size(); ++function) {
    const char* versioned = nullptr;
    if (library_.get_function_name(domain, function, &versioned) != kSuccess || !versioned)
      continue;
    const std::string_view name(versioned, std::strcspn(versioned, "_"));
    if (mentions(name, kChattyCalls)) {
      names.chatty.push_back(function);
    } else if (mentions(name, kRecordedCalls)) {
      names.recorded[function] = recorder.strings.intern(name);
    }
  }
  return names;
}

void ActivityLog::add_call(const CallRecord& call, Domain domain) {
  const auto& names = names_of(domain).recorded;
  if (const StringId name = names[index_in(names, call.function)]) {
    calls_.push(HostCall{call.start, call.end, call.correlation, call.thread, name, call.result});
  }
}

template <class Transfer>
StringId ActivityLog::name_of_copy(const Transfer& copy) {
  const size_t direction = index_in(kDirections, copy.direction);
  const size_t from = index_in(kMemories, copy.source_memory);
  const size_t to = index_in(kMemories, copy.target_memory);
  StringId& known = copy_names_[direction][from][to];
  if (!load_relaxed(known)) {
    char name[64];
    std::snprintf(name, sizeof name, "Memcpy %s (%s -> %s)", kDirections[direction],
                  kMemories[from], kMemories[to]);
    store_relaxed(known, recorder.strings.intern(name));
  }
  return load_relaxed(known);
}

}  // namespace rankscope::cupti
