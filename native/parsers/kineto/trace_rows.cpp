#include "parsers/kineto/trace_rows.h"

#include <stdexcept>

#include "parsers/kineto/json_values.h"
#include "text/prefix.h"

namespace rankscope::kineto {
namespace {

constexpr int64_t kUnknown = -1;
constexpr size_t kDeepestPythonStack = 512;

bool names_communication(std::string_view name) {
  for (const char* prefix : {"nccl:", "gloo:", "xccl:", "mpi:", "ucc:", "record_param_comms"}) {
    if (starts_with(name, prefix)) return true;
  }
  return false;
}

int32_t small_integer_or(std::string_view value, int64_t fallback) {
  const int64_t number = integer_or(value, fallback);
  return static_cast<int32_t>(std::clamp<int64_t>(number, INT32_MIN, INT32_MAX));
}

// Early traces call a stream's row "stream 7".
int64_t stream_of(const EventFields& fields) {
  std::string_view row = unquoted(fields[kTid]);
  if (starts_with(row, "stream ")) row.remove_prefix(7);
  const int64_t stream = integer_or(fields[kStream], integer_or(row, kUnknown));
  return stream == UINT32_MAX ? kUnknown : stream;
}

}  // namespace

int32_t Texts::intern(std::string_view text) {
  if (const auto found = ids_.find(text); found != ids_.end()) return found->second;
  bytes_ += text.size() + 100;  // with what the containers add
  if (bytes_ > TraceRows::kMostTextBytes) throw std::length_error("more than 2 GiB of names");
  const auto id = static_cast<int32_t>(texts_.size());
  ids_.emplace(texts_.emplace_back(text), id);
  return id;
}

bool TraceRows::add(const EventFields& fields) {
  if (host.size() + device.size() + memory.size() >= kMostRows) {
    throw std::length_error("more than 500 million events");
  }
  const std::string_view phase = unquoted(fields[kPhase]), name = unquoted(fields[kName]);
  if (phase == "X") return add_interval(fields);
  if (name == "[memory]") return add_memory(fields);
  if (phase == "M" && name == "thread_name") {
    std::string& given = thread_names[intern_pair(threads, fields[kPid], fields[kTid])];
    given.clear();
    append_text(fields[kGivenName], given);
  }
  return !phase.empty();
}

bool TraceRows::add_interval(const EventFields& fields) {
  // The autograd profiler has no categories, and says "CPU functions" in place of a pid.
  const auto category = fields[kCategory].empty() ? fields[kPid] : fields[kCategory];
  const int32_t label = intern_label(category, fields[kName]);
  const LabelTraits traits = traits_[label];
  const auto start = scaled_number(fields[kTime], 3), length = scaled_number(fields[kDuration], 3);
  const bool timed = start && length && std::abs(*start + *length) <= kLargestNumber;
  const bool described = traits.is_communication || !fields[kCollectiveName].empty();
  const int32_t described_by = described ? intern_arguments(fields) : 0;
  const int64_t correlation = integer_or(fields[kCorrelation], kUnknown);
  const int64_t collective_number = integer_or(fields[kCollectiveNumber], kUnknown);
  if (traits.on_device) {
    device.push_back({timed ? *start : 0, timed ? *start + *length : 0, correlation,
                      integer_or(fields[kCopiedBytes], 0), stream_of(fields), collective_number,
                      label, small_integer_or(fields[kDevice], integer_or(fields[kPid], 0)),
                      small_integer_or(fields[kGraph], 0), described_by});
    return true;
  }
  if (!timed) return false;
  const int64_t number =
      described ? collective_number : integer_or(fields[kSequenceNumber], correlation);
  const int32_t context =
      fields[kCallStack].empty() ? 0 : intern_context(0, intern_label("stack", fields[kCallStack]));
  // An operator that had not returned when the profiler stopped has a negative duration.
  host.push_back({*start, *length < 0 ? INT64_MAX : *start + *length, number, label,
                  intern_pair(threads, fields[kPid], fields[kTid]), context, described_by});
  return true;
}

bool TraceRows::add_memory(const EventFields& fields) {
  const auto time = scaled_number(fields[kTime], 3);
  if (!time) return false;
  memory.push_back(
      {*time, integer_or(fields[kAllocatedBytes], 0), integer_or(fields[kTotalAllocated], kUnknown),
       integer_or(fields[kTotalReserved], kUnknown), small_integer_or(fields[kDeviceType], 0),
       small_integer_or(fields[kDeviceId], 0)});
  return true;
}

int32_t TraceRows::intern_pair(Texts& texts, std::string_view first, std::string_view second) {
  first = unquoted(first);
  scratch_.assign(first.substr(0, first.find('\0')));
  scratch_.push_back('\0');
  append_text(second, scratch_);
  return texts.intern(scratch_);
}

int32_t TraceRows::intern_label(std::string_view category, std::string_view name) {
  const int32_t label = intern_pair(labels, category, name);
  if (static_cast<size_t>(label) == traits_.size()) {
    category = unquoted(category);
    name = unquoted(name);
    traits_.push_back({device_categories_.count(category) > 0, category == "python_function",
                       starts_with(name, "nn.Module: "), names_communication(name)});
  }
  return label;
}

int32_t TraceRows::intern_arguments(const EventFields& fields) {
  scratch_.assign("{");
  for (int field = kCollectiveName; field < kFieldCount; ++field) {
    if (fields[field].empty()) continue;
    scratch_.append(scratch_.size() > 1 ? ",\"" : "\"").append(kFieldKeys[field]).append("\":");
    scratch_.append(fields[field]);
  }
  return arguments.intern(scratch_.append("}"));
}

int32_t TraceRows::intern_context(int32_t parent, int32_t label) {
  const uint64_t key = static_cast<uint64_t>(parent) << 32 | static_cast<uint32_t>(label);
  const auto [found, added] = context_ids_.try_emplace(key, static_cast<int32_t>(contexts.size()));
  if (added) contexts.push_back({parent, label, 0});
  return found->second;
}

void TraceRows::finish() {
  std::stable_sort(host.begin(), host.end(), [&](const HostRow& a, const HostRow& b) {
    if (a.start != b.start) return a.start < b.start;
    if (a.end != b.end) return a.end > b.end;
    return traits_[a.label].is_python > traits_[b.label].is_python;
  });
  struct OpenCall {
    int64_t end;
    int32_t context;
  };
  std::vector<std::vector<OpenCall>> calls_of_thread(threads.all().size());
  host_rows_of_label.assign(labels.all().size(), 0);
  for (HostRow& row : host) {
    ++host_rows_of_label[row.label];
    auto& calls = calls_of_thread[row.thread];
    while (!calls.empty() && calls.back().end <= row.start) calls.pop_back();
    const int32_t around = calls.empty() ? 0 : calls.back().context;
    const LabelTraits traits = traits_[row.label];
    if (!traits.is_python) {
      if (row.context == 0) row.context = around;
    } else if (calls.size() < kDeepestPythonStack) {
      calls.push_back({row.end, intern_context(around, row.label)});
      row.context = traits.is_module ? calls.back().context : 0;
    }
    contexts[row.context].used = 1;
  }
}

}  // namespace rankscope::kineto
