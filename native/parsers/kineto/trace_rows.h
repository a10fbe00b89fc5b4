// Turns events into rows of numbers.
// rankscope_profiler/readers/kineto/parsing.py mirrors the layouts.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "parsers/kineto/event_fields.h"
#include "parsers/kineto/row_buffer.h"

namespace rankscope::kineto {

struct HostRow {
  int64_t start, end;
  int64_t number;  // the correlation id, or the sequence number of autograd or of a collective
  int32_t label, thread, context, arguments;
};

struct DeviceRow {
  int64_t start, end, correlation, bytes, stream, number;
  int32_t label, device, graph, arguments;
};

struct MemoryRow {
  int64_t time, change, allocated, reserved;
  int32_t device_type, device;
};

// A Python call, within the call of another context. Context 0 is "no call".
struct ContextRow {
  int32_t parent, label;
  int32_t used;  // some row points to it
};

// Numbers distinct texts from 1; 0 is the empty text. A pair is joined by a zero byte.
class Texts {
 public:
  Texts() { intern({}); }
  int32_t intern(std::string_view text);
  const std::deque<std::string>& all() const { return texts_; }

 private:
  std::deque<std::string> texts_;
  std::unordered_map<std::string_view, int32_t> ids_;
  size_t bytes_ = 0;
};

class TraceRows {
 public:
  static constexpr size_t kMostRows = 500'000'000;
  static constexpr size_t kMostTextBytes = size_t{2} << 30;

  explicit TraceRows(const std::vector<std::string>& device_categories)
      : device_categories_(device_categories.begin(), device_categories.end()) {}

  // False if the event should have given a row and could not.
  bool add(const EventFields& fields);
  // Orders the host's rows by start, outer first, and finds the Python calls around each.
  void finish();

  RowBuffer<HostRow> host;
  RowBuffer<DeviceRow> device;
  RowBuffer<MemoryRow> memory;
  std::vector<ContextRow> contexts{{0, 0, 0}};
  Texts labels;     // category and name
  Texts threads;    // pid and tid
  Texts arguments;  // of collectives, as JSON objects
  std::vector<int64_t> host_rows_of_label;
  std::map<int32_t, std::string> thread_names;

 private:
  struct LabelTraits {
    bool on_device, is_python, is_module, is_communication;
  };

  bool add_interval(const EventFields& fields);
  bool add_memory(const EventFields& fields);
  int32_t intern_pair(Texts& texts, std::string_view first, std::string_view second);
  int32_t intern_label(std::string_view category, std::string_view name);
  int32_t intern_arguments(const EventFields& fields);
  int32_t intern_context(int32_t parent, int32_t label);

  std::set<std::string, std::less<>> device_categories_;
  std::vector<LabelTraits> traits_{{}};
  std::unordered_map<uint64_t, int32_t> context_ids_;
  std::string scratch_;
};

}  // namespace rankscope::kineto
