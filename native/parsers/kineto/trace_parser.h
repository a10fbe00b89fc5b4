// Reads a Chrome-format trace as it arrives, in pieces that may end anywhere.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "parsers/kineto/trace_rows.h"

namespace rankscope::kineto {

struct Damage {
  int64_t repaired_events = 0;
  int64_t skipped_events = 0;
  int64_t skipped_metadata = 0;
  int64_t first_offset = -1;
  bool cut_short = false;
  bool trailing_text = false;
};

// Throws std::length_error where the input passes a limit.
class TraceParser {
 public:
  static constexpr size_t kLargestValue = size_t{64} << 20;

  TraceParser(const std::vector<std::string>& device_categories,
              std::vector<std::string> metadata_keys)
      : rows(device_categories), metadata_keys_(std::move(metadata_keys)) {}

  void feed(std::string_view piece);
  void finish();

  TraceRows rows;
  Damage damage;
  std::map<std::string, std::string> metadata;  // as written
  bool has_events = false;

 private:
  enum class Place { kStart, kMembers, kEvents, kEnd };

  size_t consume(std::string_view text);
  // Each of these moves past one item, or returns false if it needs more text to do so.
  bool open(Cursor& cursor);
  bool read_member(Cursor& cursor);
  bool skip_damaged_member(Cursor& cursor);
  bool read_list_item(Cursor& cursor);
  bool recover_event(Cursor& cursor);
  bool may_wait(const Cursor& cursor) const;
  void count_damage(int64_t& counter);

  std::vector<std::string> metadata_keys_;
  std::string pending_;
  size_t retry_at_size_ = 0;
  int64_t consumed_ = 0;
  int64_t item_offset_ = 0;
  Place place_ = Place::kStart;
  bool bare_list_ = false;
  bool finishing_ = false;
  EventFields fields_;
};

}  // namespace rankscope::kineto
