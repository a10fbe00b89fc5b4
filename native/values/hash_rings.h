// The rings of the `hashes` source: the first steps are kept, and of the others the newest.
#pragma once

#include <mutex>
#include <unordered_map>
#include <vector>

#include "recorder/recorder.h"

namespace rankscope::values {

// These three are as in hashes/records.py.
enum class RowKind : uint8_t { kCall, kInput, kOutput, kStepBegins, kStepEnds };
enum RowFlag : uint8_t { kUnknown = 1, kWholeStorage = 2, kGenerator = 4 };
enum class SiteKind : uint8_t { kOperator, kAllocation };

struct HashRow {
  int32_t step;
  uint32_t hash;   // of a call: of its other arguments
  uint32_t place;  // of a call: its site; of a tensor: its storage
  RowKind kind;
  uint8_t flags;
  uint16_t geometry;
};

struct HashSite {
  StackId stack;
  StringId name, outer_name, module;
  uint32_t kind, number;
};

// A row whose hash a device still has to deliver has a ticket.
struct TicketedRow {
  HashRow row;
  uint64_t ticket = 0;
};

class HashRings {
 public:
  // Throws std::length_error.
  static HashRings& of(Recorder& recorder);

  // 0 once the table of sites is full.
  uint32_t number_of(HashSite site);
  void begin_step(int32_t step);
  void end_step();
  void write(const std::vector<TicketedRow>& rows);
  void deliver(uint64_t ticket, uint32_t hash);

 private:
  explicit HashRings(Recorder& recorder);
  std::pair<Ring*, RecordId> push(HashRow row);

  std::mutex mutex_;
  Ring &sites_, &first_, &newest_;
  std::unordered_map<uint64_t, uint32_t> site_numbers_;
  std::unordered_map<uint64_t, std::pair<Ring*, RecordId>> awaited_;
  int32_t step_ = 0;
  uint32_t rows_in_step_ = 0;
};

}  // namespace rankscope::values
