// Sums up each group's collectives before the ring overwrites them, so that a mismatch outlives it.
// flight_recorder's earlier/digests.py compares the sums.
#include <nanobind/stl/string.h>

#include <map>
#include <set>
#include <string>
#include <tuple>

#include "module.h"
#include "recorder/collective_log.h"

namespace nb = nanobind;

namespace rankscope {
namespace {

constexpr RecordId kSettlesAfter = 32;  // until then a call that torch refused may be withdrawn
constexpr uint32_t kRecentEvery = 16;
constexpr size_t kMostCachedSignatures = 4096;

struct Digest {
  int64_t seq;
  uint64_t coverage;  // a hash of the sequence numbers that are in the sums
  uint64_t sum;       // of the signatures
  uint64_t weighted;  // of each signature times its sequence number
  uint32_t group;
  int32_t step;
  uint64_t is_itemized;  // each signature in the sums is among the first calls
};

struct FirstCall {
  int64_t seq;
  uint64_t signature;
  uint32_t group;
  int32_t step;
  StackId stack;
  StringId text;
};

struct Signature {
  uint64_t hash = 0;
  std::string text;
};

// 1, 2, 3, 4, 6, 8, 12, 16 and so on.
bool is_milestone(uint64_t count) { return count >> __builtin_ctzll(count) <= 3; }

class Digests {
 public:
  // `describe(op, peer, call)` gives what all ranks must agree on, as a text.
  Digests(CollectiveLog& log, nb::object describe)
      : log_(log),
        describe_(std::move(describe)),
        milestones_(digest_ring("digests", SectionKind::kKept)),
        recent_(digest_ring("digests/recent", SectionKind::kWrapping)),
        first_calls_(log.recorder.file.ring(
            {"first_calls", sizeof(FirstCall), 1 << 10,
             "seq:i8,signature:u8,group:u4,step:i4,stack:stack,text:string", SectionKind::kKept})) {
  }

  void catch_up(RecordId newest) {
    if (is_busy_) return;  // `describe_` lets other threads run
    is_busy_ = true;
    try {
      for (; next_ + kSettlesAfter <= newest; ++next_) {
        if (const CollectiveRecord* record = log_.recent(next_)) add(*record);
      }
    } catch (...) {
      is_busy_ = false;
      throw;
    }
    is_busy_ = false;
  }

 private:
  struct GroupState {
    Digest digest{};
    uint64_t count = 0;
    std::set<uint64_t> signatures;
  };

  Ring& digest_ring(const char* name, SectionKind kind) {
    return log_.recorder.file.ring({name, sizeof(Digest), 1 << 11,
                                    "seq:i8,coverage:u8,sum:u8,weighted:u8,group:u4,step:i4,"
                                    "is_itemized:u8",
                                    kind});
  }

  // By value, since the ring may move on while `describe_` runs.
  void add(const CollectiveRecord record) {
    if (record.seq <= 0 || record.op >= CollectiveRecord::kSend) return;
    const Signature& signature = signature_of(record);
    if (signature.text.empty()) return;
    GroupState& state = groups_[record.group];
    const Digest& before = state.digest;
    state.digest = {record.seq,
                    mix(before.coverage + 1, record.seq),
                    before.sum + signature.hash,
                    before.weighted + signature.hash * record.seq,
                    record.group,
                    record.step,
                    has_room(first_calls_)};
    if (is_milestone(++state.count) && has_room(milestones_)) {
      milestones_.push(state.digest);
    } else if (state.count % kRecentEvery == 0) {
      recent_.push(state.digest);
    }
    if (has_room(first_calls_) && state.signatures.insert(signature.hash).second) {
      first_calls_.push(FirstCall{record.seq, signature.hash, record.group, record.step,
                                  record.stack, log_.recorder.strings.intern(signature.text)});
    }
  }

  static bool has_room(const Ring& kept) { return kept.head() < kept.capacity(); }

  const Signature& signature_of(const CollectiveRecord& record) {
    const std::tuple key{record.op, record.peer, record.call};
    if (const auto known = signatures_.find(key); known != signatures_.end()) return known->second;
    const std::string call = call_text(record.call);
    Signature signature;
    signature.text = nb::cast<std::string>(
        describe_(record.op, record.peer, nb::bytes(call.data(), call.size())));
    for (const unsigned char letter : signature.text) {
      signature.hash = mix(signature.hash + 1, letter);
    }
    if (signatures_.size() == kMostCachedSignatures) signatures_.clear();
    return signatures_[key] = std::move(signature);
  }

  // Empty once it is overwritten.
  std::string call_text(RecordId id) const {
    std::string text;
    for (uint32_t part = 0;; ++part) {
      const auto* chunk = log_.calls.find<TextChunk>(id + part);
      if (!chunk || chunk->part != part) return "";
      text.append(chunk->bytes, std::min(sizeof chunk->bytes, chunk->length - text.size()));
      if (text.size() == chunk->length) return text;
    }
  }

  CollectiveLog& log_;
  nb::object describe_;
  Ring& milestones_;
  Ring& recent_;
  Ring& first_calls_;
  RecordId next_ = 1;
  bool is_busy_ = false;
  std::map<uint32_t, GroupState> groups_;
  std::map<std::tuple<uint8_t, int32_t, uint32_t>, Signature> signatures_;
};

void bind(nb::module_& module) {
  nb::class_<Digests>(module, "Digests")
      .def_static(
          "create",
          [](CollectiveLog& log, nb::object describe) { return new Digests(log, describe); },
          nb::rv_policy::reference)
      .def("catch_up", &Digests::catch_up);
}

const Submodule kRegistered("digests", &bind);

}  // namespace
}  // namespace rankscope
