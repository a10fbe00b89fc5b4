#include "parsers/rings/kinds.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>

#include "parsers/rings/collective.h"
#include "parsers/rings/numbering.h"

namespace rankscope::rings {
namespace {

uint64_t pair(uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; }

Numbering<4>::Key key_of(const Collective& call) {
  const uint32_t known = (call.issued > 0) | (call.start > 0) << 1 | (call.end > 0) << 2 |
                         (call.seq > 0) << 3 | (call.seq < 0) << 4;
  return {pair(call.group, call.call), pair(call.stack, call.thread), pair(call.peer, call.tag),
          pair(known, call.op | call.state << 8 | uint32_t{call.flags} << 16)};
}

}  // namespace

std::vector<Kind> sort_into_kinds(Column collectives, Column kinds, Column seqs, Column steps) {
  Numbering<4> numbering;
  std::vector<Kind> facts;
  std::vector<std::pair<int64_t, int64_t>> firsts;  // the seq and the step
  for (size_t row = 0; row < collectives.size; ++row) {
    const Collective& call = collective_at(collectives, row);
    const auto index = static_cast<int64_t>(row);
    const uint32_t number = numbering.number(key_of(call));
    if (number == facts.size()) {
      facts.push_back({0, index, index, index, call.end, 0});
      firsts.push_back({int64_t{call.seq}, int64_t{call.step}});
    }
    Kind& kind = facts[number];
    kind.count += 1;
    kind.last_row = index;
    if (call.end > kind.latest_end) {
      kind.latest_end = call.end;
      kind.last_to_end = index;
    }
    if (const int64_t reached = call.reached(); reached > 0) {
      kind.longest = std::max(kind.longest, difference(call.end, reached));
    }
    const auto [first_seq, first_step] = firsts[number];
    kinds.set(row, number);
    seqs.set(row, difference(call.seq, first_seq));
    steps.set(row, difference(call.step, first_step));
  }
  return facts;
}

std::tuple<std::vector<int>, std::vector<int>, int> codes_in(Column collectives) {
  std::array<bool, 256> has_op{}, has_state{};
  int flags = 0;
  for (size_t row = 0; row < collectives.size; ++row) {
    const Collective& call = collective_at(collectives, row);
    has_op[call.op] = has_state[call.state] = true;
    flags |= call.flags;
  }
  std::vector<int> ops, states;
  for (int code = 0; code < 256; ++code) {
    if (has_op[code]) ops.push_back(code);
    if (has_state[code]) states.push_back(code);
  }
  return {ops, states, flags};
}

void split(Column kinds, Column seqs, const std::vector<int32_t>& part_of_kind,
           const std::vector<int64_t>& first_seqs, const std::vector<Column>& indexes_of_parts,
           const std::vector<Column>& seqs_of_parts) {
  std::vector<size_t> filled(indexes_of_parts.size());
  for (size_t row = 0; row < kinds.size; ++row) {
    const size_t kind = kinds.integer(row);
    const int32_t part = part_of_kind.at(kind);
    if (part < 0) continue;
    const size_t position = filled.at(part)++;
    if (position >= indexes_of_parts[part].size) throw std::length_error("a part is too short");
    indexes_of_parts[part].set(position, static_cast<int32_t>(row));
    seqs_of_parts[part].set(position,
                            static_cast<uint64_t>(first_seqs.at(kind)) + seqs.integer(row));
  }
}

bool agree(Column agreed, Column indexes, Column kinds, const std::vector<int32_t>& value_of_kind) {
  for (size_t position = 0; position < agreed.size; ++position) {
    const size_t row = indexes.integer(position);
    if (row >= kinds.size) continue;
    const int32_t value = value_of_kind.at(kinds.integer(row));
    const auto usual = agreed.get<int32_t>(position);
    if (usual == value) continue;
    if (usual >= 0) return false;
    agreed.set(position, value);
  }
  return true;
}

}  // namespace rankscope::rings
