#include "parsers/pickle/flight_dump.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <unordered_map>

namespace rankscope::pickle {
namespace {

// Entries may share their lists and strings, so a small file could ask for endless work.
constexpr uint64_t kMostWorkPerByte = 500;
constexpr uint64_t kWorkAlwaysAllowed = 1 << 20;

enum Field {
  kRecordId,
  kPgId,
  kProcessGroup,
  kThreadName,
  kThreadId,
  kCollectiveSeq,
  kOldSeq,
  kP2pSeq,
  kName,
  kCreated,
  kInputSizes,
  kInputDtypes,
  kOutputSizes,
  kOutputDtypes,
  kState,
  kStarted,
  kRetired,
  kTimeout,
  kIsP2p,
  kFrames,
  kUnused,
};

constexpr std::array<std::string_view, kUnused> kFieldNames = {
    "record_id",      "pg_id",
    "process_group",  "thread_name",
    "thread_id",      "collective_seq_id",
    "seq_id",         "p2p_seq_id",
    "profiling_name", "time_created_ns",
    "input_sizes",    "input_dtypes",
    "output_sizes",   "output_dtypes",
    "state",          "time_discovered_started_ns",
    "retired",        "timeout_ms",
    "is_p2p",         "frames",
};

using Fields = std::array<Value, kUnused + 1>;

class Numbering {
 public:
  explicit Numbering(std::vector<std::string>& records) : records_(records) {}

  int32_t number(const std::string& record) {
    const auto [found, added] = numbers_.try_emplace(record, static_cast<int32_t>(records_.size()));
    if (added) records_.push_back(record);
    return found->second;
  }

 private:
  std::vector<std::string>& records_;
  std::unordered_map<std::string, int32_t> numbers_;
};

class DumpReader {
 public:
  DumpReader(const Document& document, FlightDump& dump)
      : document_(document),
        dump_(dump),
        work_left_(kWorkAlwaysAllowed + kMostWorkPerByte * document.byte_size()) {}

  void read() {
    const Value& root = document_.root();
    // torch 2.2 dumps the bare list of entries.
    const Value entries = root.is_sequence() ? root : find(root, "entries");
    const Value configs = find(root, "pg_config");
    if (!entries.is_sequence() && configs.kind != Kind::kDict) {
      throw Refused("not a Flight Recorder dump: it has neither entries nor pg_config");
    }
    const Items items = entries.is_sequence() ? document_.items(entries) : Items{};
    dump_.entries.reserve(items.size);
    for (const Value& entry : items) dump_.entries.push_back(read_entry(entry));
    read_configs(configs);
    read_statuses(find(root, "pg_status"));
    const Value library = find(root, "comm_lib_version");
    dump_.versions = record({find(root, "version"),
                             library.kind == Kind::kText ? library : find(root, "nccl_version")});
  }

 private:
  FlightEntry read_entry(const Value& dict) {
    const Fields fields = split(dict);
    if (fields[kName].kind != Kind::kText) {
      throw Refused("entry " + std::to_string(dump_.entries.size()) + " has no profiling_name");
    }
    FlightEntry entry;
    entry.record_id = integer(fields[kRecordId], -1);
    entry.created = integer(fields[kCreated], -1);
    entry.collective_seq = integer(fields[kCollectiveSeq], integer(fields[kOldSeq], -1));
    entry.p2p_seq = integer(fields[kP2pSeq], 0);
    entry.state = state_of(document_.text(fields[kState]));
    entry.retired = integer(fields[kRetired], 0) != 0;
    entry.start_timed = integer(fields[kStarted], 0) > 0;
    entry.is_p2p = integer(fields[kIsP2p], 0) != 0;
    // The group is a name and a description, or in early versions a name alone.
    const Items named = document_.items(fields[kProcessGroup]);
    entry.group =
        groups_.number(named.size == 2 ? record({fields[kPgId], named[0], named[1]})
                                       : record({fields[kPgId], fields[kProcessGroup], {}}));
    entry.signature =
        signatures_.number(record({fields[kName], fields[kInputSizes], fields[kInputDtypes],
                                   fields[kOutputSizes], fields[kOutputDtypes]}));
    entry.thread = threads_.number(record({fields[kThreadId], fields[kThreadName]}));
    entry.stack = stack_number(document_.items(fields[kFrames]));
    dump_.longest_timeout_ms = std::max(dump_.longest_timeout_ms, integer(fields[kTimeout], 0));
    return entry;
  }

  // Entries repeat the same keys in the same order, so each place remembers its last key.
  Fields split(const Value& dict) {
    Fields fields;
    const Items pairs = dict.kind == Kind::kDict ? document_.items(dict) : Items{};
    spend(pairs.size);
    for (size_t index = 0; index < pairs.size; index += 2) {
      const std::string_view key = document_.text(pairs[index]);
      auto& [last_key, field] = last_keys_[index / 2 % last_keys_.size()];
      if (key.data() == nullptr) continue;
      if (key.data() != last_key) {
        last_key = key.data();
        field = std::find(kFieldNames.begin(), kFieldNames.end(), key) - kFieldNames.begin();
      }
      fields[field] = pairs[index + 1];
    }
    return fields;
  }

  // torch shares one dict among all uses of a frame, so their identities tell a stack cheaply.
  int32_t stack_number(Items frames) {
    spend(frames.size);
    identities_.assign(reinterpret_cast<const char*>(frames.first), frames.size * sizeof(Value));
    const auto [found, added] = stack_numbers_.try_emplace(identities_);
    if (added) {
      std::string stack;
      for (const Value& frame : frames) {
        stack += record({find(frame, "name"), find(frame, "filename"), find(frame, "line")});
      }
      found->second = stacks_.number(stack);
    }
    return found->second;
  }

  void read_configs(const Value& configs) {
    const Items pairs = configs.kind == Kind::kDict ? document_.items(configs) : Items{};
    for (size_t index = 0; index < pairs.size; index += 2) {
      // Format 1.4 maps each pg_id straight to a list of ranks.
      const Value& config = pairs[index + 1];
      const Value ranks = config.kind == Kind::kDict ? find(config, "ranks") : config;
      dump_.configs.push_back(record({pairs[index], find(config, "desc"), ranks}));
    }
  }

  void read_statuses(const Value& statuses) {
    dump_.has_statuses = statuses.kind == Kind::kDict;
    const Items pairs = dump_.has_statuses ? document_.items(statuses) : Items{};
    for (size_t index = 0; index < pairs.size; index += 2) {
      const Value& status = pairs[index + 1];
      dump_.statuses.emplace_back(integer(pairs[index], -1),
                                  integer(find(status, "last_enqueued_collective"), -1),
                                  integer(find(status, "last_started_collective"), -1),
                                  integer(find(status, "last_completed_collective"), -1));
    }
  }

  static EntryState state_of(std::string_view name) {
    if (name == "completed") return EntryState::kCompleted;
    if (name == "started") return EntryState::kStarted;
    return name == "scheduled" ? EntryState::kScheduled : EntryState::kUnknown;
  }

  // The JSON form writes some numbers as strings.
  int64_t integer(const Value& value, int64_t fallback) {
    if (value.kind == Kind::kInteger) return value.number;
    const std::string_view text = document_.text(value);
    spend(text.size());
    if (!text.empty()) std::from_chars(text.data(), text.data() + text.size(), fallback);
    return fallback;
  }

  Value find(const Value& dict, std::string_view key) {
    spend(document_.items(dict).size);
    return document_.find(dict, key);
  }

  // The result is good until the next call.
  const std::string& record(std::initializer_list<Value> values) {
    record_.clear();
    for (const Value& value : values) {
      write(value, 0);
      record_.push_back('\0');
    }
    return record_;
  }

  // A list's items each end with ';', and those of a list within it with ','.
  void write(const Value& value, int depth) {
    spend(1 + value.length);
    if (value.kind == Kind::kInteger) {
      char digits[20];
      record_.append(digits, std::to_chars(digits, digits + sizeof digits, value.number).ptr);
    } else if (value.kind == Kind::kText) {
      const std::string_view text = document_.text(value);
      record_.append(text.substr(0, text.find('\0')));
    } else if (value.is_sequence() && depth < 2) {
      for (const Value& item : document_.items(value)) {
        write(item, depth + 1);
        record_.push_back(depth == 0 ? ';' : ',');
      }
    }
  }

  void spend(uint64_t work) {
    if (work > work_left_) throw Refused("its shared objects expand past any real dump's");
    work_left_ -= work;
  }

  const Document& document_;
  FlightDump& dump_;
  uint64_t work_left_;
  Numbering groups_{dump_.groups};
  Numbering signatures_{dump_.signatures};
  Numbering stacks_{dump_.stacks};
  Numbering threads_{dump_.threads};
  std::unordered_map<std::string, int32_t> stack_numbers_;
  std::array<std::pair<const char*, size_t>, 32> last_keys_{};
  std::string record_;
  std::string identities_;
};

}  // namespace

FlightDump read_flight_dump(const Document& document) {
  FlightDump dump;
  DumpReader(document, dump).read();
  return dump;
}

}  // namespace rankscope::pickle
