#include "parsers/kineto/trace_parser.h"

#include <algorithm>
#include <stdexcept>

namespace rankscope::kineto {
namespace {

constexpr std::string_view kEventsKey = "traceEvents";
constexpr size_t kNowhere = std::string_view::npos;

}  // namespace

void TraceParser::feed(std::string_view piece) {
  pending_.append(piece);
  if (pending_.size() < retry_at_size_) return;
  pending_.erase(0, consume(pending_));
  if (pending_.size() > kLargestValue) throw std::length_error("a single value of over 64 MiB");
  // Waiting for twice as much keeps the attempts at one large value linear in its size.
  retry_at_size_ = std::min(pending_.size() * 2, kLargestValue + 1);
}

void TraceParser::finish() {
  finishing_ = true;
  consume(pending_);
  pending_ = std::string();
  damage.cut_short = place_ != Place::kEnd;
  rows.finish();
}

size_t TraceParser::consume(std::string_view text) {
  Cursor cursor(text);
  while (cursor.skip_space()) {
    item_offset_ = consumed_ + (cursor.rest().data() - text.data());
    if (place_ == Place::kEnd) {
      damage.trailing_text = true;
      cursor.advance(cursor.rest().size());
    } else if (cursor.peek() == ',') {
      cursor.advance();
    } else if (!(place_ == Place::kEvents    ? read_list_item(cursor)
                 : place_ == Place::kMembers ? read_member(cursor)
                                             : open(cursor))) {
      break;
    }
  }
  const size_t used = text.size() - cursor.rest().size();
  consumed_ += static_cast<int64_t>(used);
  return used;
}

bool TraceParser::open(Cursor& cursor) {
  has_events = bare_list_ = cursor.peek() == '[';
  place_ = bare_list_ ? Place::kEvents : cursor.peek() == '{' ? Place::kMembers : Place::kEnd;
  cursor.advance();
  return true;
}

bool TraceParser::read_member(Cursor& cursor) {
  Cursor ahead = cursor;
  if (ahead.peek() == '}') {
    // Before the events, this brace can only belong to invalid metadata.
    if (has_events) place_ = Place::kEnd;
    cursor.advance();
    return true;
  }
  std::string_view key, value;
  Scan scan = ahead.key(key);
  if (scan == Scan::kOk && key == kEventsKey && ahead.peek() == '[') {
    has_events = true;
    place_ = Place::kEvents;
    (cursor = ahead).advance();
    return true;
  }
  if (scan == Scan::kOk) scan = ahead.value(value);
  if (scan == Scan::kNeedsMore && may_wait(cursor)) return false;
  if (scan != Scan::kOk) return skip_damaged_member(cursor);
  if (std::count(metadata_keys_.begin(), metadata_keys_.end(), key)) {
    metadata[std::string(key)] = value;
  }
  cursor = ahead;
  return true;
}

// `add_metadata_json` puts any text into the file, so go on at the next key that matters.
bool TraceParser::skip_damaged_member(Cursor& cursor) {
  const std::string_view text = cursor.rest();
  for (size_t at = 0; (at = text.find('"', at + 1)) != kNowhere;) {
    std::string_view key;
    if (Cursor(text.substr(at, 64)).key(key) != Scan::kOk) continue;
    if (key == kEventsKey || std::count(metadata_keys_.begin(), metadata_keys_.end(), key)) {
      count_damage(damage.skipped_metadata);
      cursor.advance(at);
      return true;
    }
  }
  const size_t last = text.find_last_not_of(" \t\r\n");
  if (!finishing_ || text[last] != '}') return false;
  count_damage(damage.skipped_metadata);
  cursor.advance(last);
  return true;
}

bool TraceParser::read_list_item(Cursor& cursor) {
  if (cursor.peek() == ']') {
    place_ = bare_list_ ? Place::kEnd : Place::kMembers;
    cursor.advance();
    return true;
  }
  Cursor ahead = cursor;
  const Scan scan = read_event(ahead, fields_);
  if (scan == Scan::kNeedsMore && may_wait(cursor)) return false;
  if (scan != Scan::kOk) return recover_event(cursor);
  // A brace in a name can close the event early. Only what follows shows that.
  if (!ahead.skip_space()) {
    if (!finishing_) return false;
  } else if (ahead.peek() != ',' && ahead.peek() != ']' && ahead.peek() != '{') {
    return recover_event(cursor);
  }
  if (!rows.add(fields_)) count_damage(damage.skipped_events);
  cursor = ahead;
  return true;
}

bool TraceParser::recover_event(Cursor& cursor) {
  const std::string_view text = cursor.rest();
  size_t length = damaged_event_length(text, finishing_);
  if (length == kNowhere && finishing_ && bare_list_) {
    const size_t last = text.find_last_not_of(" \t\r\n");
    if (text[last] == ']' && text.find_last_not_of(" \t\r\n", last - 1) == text.rfind('}')) {
      length = last;
    }
  }
  if (length == kNowhere) return false;
  const bool repaired = salvage_event(text.substr(0, length), fields_) && rows.add(fields_);
  count_damage(repaired ? damage.repaired_events : damage.skipped_events);
  cursor.advance(length);
  return true;
}

// A value that never ends, such as one with a stray bracket, is damage like any other.
bool TraceParser::may_wait(const Cursor& cursor) const {
  return !finishing_ && cursor.rest().size() <= kLargestValue;
}

void TraceParser::count_damage(int64_t& counter) {
  ++counter;
  if (damage.first_offset < 0) damage.first_offset = item_offset_;
}

}  // namespace rankscope::kineto
