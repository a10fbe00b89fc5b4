#include "parsers/kineto/event_fields.h"

namespace rankscope::kineto {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

template <int kFirst, int kLast>
int field_named(std::string_view key) {
  // Unrolled, so that each comparison is with a constant.
  if constexpr (kFirst == kLast) {
    return kFieldCount;
  } else {
    constexpr std::string_view kKey = kFieldKeys[kFirst];
    const bool same =
        key.size() == kKey.size() && !std::memcmp(key.data(), kKey.data(), kKey.size());
    return same ? kFirst : field_named<kFirst + 1, kLast>(key);
  }
}

Scan read_field(Cursor& cursor, int field, EventFields& fields) {
  std::string_view unused;
  return cursor.value(field == kFieldCount ? unused : fields[field]);
}

bool take(Cursor& cursor, char wanted) {
  if (!cursor.skip_space() || cursor.peek() != wanted) return false;
  cursor.advance();
  return true;
}

bool at_event_key(Cursor cursor) {
  std::string_view key;
  if (!cursor.skip_space()) return false;
  Cursor near(cursor.rest().substr(0, 32));
  if (near.key(key) != Scan::kOk) return false;
  return field_named<kPhase, kGivenName>(key) != kFieldCount || key == "args" || key == "id";
}

// The name is the one value that holds the user's text, quotes and all.
std::string_view name_up_to_next_key(std::string_view text) {
  for (size_t quote = 0; (quote = text.find('"', quote + 1)) != kNowhere;) {
    Cursor after(text.substr(quote + 1));
    if (take(after, ',') && at_event_key(after)) return text.substr(0, quote + 1);
  }
  return {};
}

}  // namespace

Scan read_event(Cursor& cursor, EventFields& fields) {
  fields.fill({});
  if (cursor.peek() != '{') return Scan::kInvalid;
  return cursor.members([&](std::string_view key) {
    if (key != "args" || cursor.peek() != '{') {
      return read_field(cursor, field_named<kPhase, kGivenName>(key), fields);
    }
    return cursor.members([&](std::string_view argument) {
      return read_field(cursor, field_named<kGivenName, kFieldCount>(argument), fields);
    });
  });
}

size_t damaged_event_length(std::string_view text, bool ends_file) {
  for (size_t at = 0; (at = text.find_first_of(",}", at)) != kNowhere; ++at) {
    Cursor after(text.substr(at + 1));
    if (take(after, '{') && at_event_key(after)) return at + 1;
    // The last event of the list, with the end of the object or its next member behind it.
    after = Cursor(text.substr(at + 1));
    if (text[at] == '}' && take(after, ']')) {
      if (take(after, '}') ? ends_file && !after.skip_space()
                           : take(after, ',') && take(after, '"')) {
        return at + 1;
      }
    }
  }
  return kNowhere;
}

bool salvage_event(std::string_view event, EventFields& fields) {
  fields.fill({});
  bool in_arguments = false, name_tried = false;
  for (size_t at = 0; (at = event.find('"', at)) != kNowhere;) {
    Cursor cursor(event.substr(at, 64));
    std::string_view key;
    if (cursor.key(key) != Scan::kOk) {
      ++at;
      continue;
    }
    at = cursor.rest().data() - event.data();
    in_arguments |= key == "args";
    int field = in_arguments ? field_named<kGivenName, kFieldCount>(key) : kFieldCount;
    if (field == kFieldCount) field = field_named<kPhase, kGivenName>(key);
    if (field == kFieldCount || fields[field].data() != nullptr) continue;
    std::string_view value;
    if (field == kName && event[at] == '"' && !name_tried) {
      name_tried = true;
      value = name_up_to_next_key(event.substr(at));
    }
    // An empty view that points somewhere marks the field as tried, which keeps this linear.
    if (value.empty() && Cursor(event.substr(at)).value(value) != Scan::kOk) {
      value = event.substr(at, 0);
    }
    fields[field] = value;
    at += value.size();
  }
  return !fields[kPhase].empty() && !fields[kName].empty() && !fields[kTime].empty();
}

}  // namespace rankscope::kineto
