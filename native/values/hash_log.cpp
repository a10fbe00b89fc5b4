#include "values/hash_log.h"

#include <algorithm>
#include <array>

#include "operators/module_names.h"
#include "python/stacks.h"
#include "values/arguments.h"
#include "values/contents.h"
#include "values/hash_rings.h"

namespace nb = nanobind;

namespace rankscope::values {
namespace {

using Generators = std::array<uint32_t, 2>;

Callback measure, generators;
std::atomic<HashRings*> rings{nullptr};
std::atomic<uint32_t> training_thread{0};
uint64_t next_ticket = 1;  // only used with the GIL
bool is_in_step = false;   // likewise

// The rows of one call, which are written together.
class CallRows {
 public:
  void begin(uint32_t site, uint64_t arguments) {
    rows_.assign(
        1, {{0, static_cast<uint32_t>(arguments ^ arguments >> 32), site, RowKind::kCall, 0, 0}});
  }

  void add_unhashed(RowKind kind, const Operand& tensor) {
    const uint8_t whole = tensor.run_bytes == tensor.storage_bytes ? kWholeStorage : 0;
    // The address of a storage alone is too soon used again.
    const auto storage = static_cast<uint32_t>(mix(mix(1, tensor.storage), tensor.base) >> 32);
    rows_.push_back({{0, 0, storage, kind, static_cast<uint8_t>(kUnknown | whole), 0}});
  }

  void add(RowKind kind, const Operand& tensor) {
    add_unhashed(kind, tensor);
    rows_.back().row.geometry = geometry_of(tensor.tensor) >> 48;
    if (tensor.on_host) {
      set_hash(checksum(tensor, false));
    } else {
      on_device_.emplace_back(rows_.size() - 1, tensor.tensor);
    }
  }

  // A boxed call's kernel may have freed its arguments by the time that it ends.
  void add_perhaps_freed(const Operand& tensor) {
    add_unhashed(RowKind::kOutput, tensor);
    if (const auto hash = tensor.on_host ? guarded_checksum(tensor) : std::nullopt) set_hash(*hash);
  }

  void add_generator(RowKind kind, uint32_t hash, uint32_t which, uint8_t flags) {
    rows_.push_back(
        {{0, hash, which, kind, static_cast<uint8_t>(flags | kGenerator | kWholeStorage), 0}});
  }

  void measure_on_device() {
    if (on_device_.empty()) return;
    with_python([&] {
      nb::list tensors;
      const uint64_t first_ticket = next_ticket;
      for (const auto& [row, tensor] : on_device_) {
        tensors.append(tensor);
        rows_[row].ticket = next_ticket++;
      }
      measure.get()(tensors, first_ticket);
    });
    on_device_.clear();
  }

  void write() {
    measure_on_device();
    rings.load()->write(rows_);
    rows_.clear();
  }

  void discard() { rows_.clear(); }
  bool is_open() const { return !rows_.empty(); }

 private:
  void set_hash(uint32_t hash) {
    rows_.back().row.hash = hash;
    rows_.back().row.flags &= ~kUnknown;
  }

  std::vector<TicketedRow> rows_;
  std::vector<std::pair<size_t, uintptr_t>> on_device_;
};

struct ThreadState {
  bool runs_backward = false;
  bool has_own_generator = false;
  Generators generators_before{};
  CallRows call;
};

thread_local ThreadState thread;

// Other threads, such as one that prefetches, run their operators in no repeatable order.
bool is_hashed_thread() { return thread.runs_backward || this_thread() == training_thread; }

Generators read_generators() {
  Generators hashes{};
  with_python([&] {
    const nb::object pair = generators.get()();
    if (!pair.is_none()) hashes = {nb::cast<uint32_t>(pair[0]), nb::cast<uint32_t>(pair[1])};
  });
  return hashes;
}

void begin(Recorder& recorder, const Call& call) {
  const Role role = call.op->role;
  const bool is_allocation = role == Role::kAllocate;
  thread.call.discard();  // of a call that raised
  if (!is_hashed_thread() || !(is_allocation || role == Role::kCompute || role == Role::kSeed))
    return;
  const SiteKind kind = is_allocation ? SiteKind::kAllocation : SiteKind::kOperator;
  const uint32_t site = rings.load()->number_of(
      {current_stack(recorder), recorder.strings.intern(call.op->name),
       recorder.strings.intern(call.outermost->name), innermost_module(own_position().frame, true),
       static_cast<uint32_t>(kind), 0});
  const Arguments arguments = hash_arguments(call.boxed);
  thread.call.begin(site, arguments.hash);
  for (const Operand& argument : call.arguments) {
    if (role == Role::kCompute && argument.is_read() && !is_wrapped_number(argument.tensor)) {
      thread.call.add(RowKind::kInput, argument);
    }
  }
  thread.call.measure_on_device();
  thread.has_own_generator = arguments.has_generator;
  if (call.op->draws && !arguments.has_generator) thread.generators_before = read_generators();
}

// Attention is tagged as random, and without dropout it draws nothing.
void add_generators() {
  if (thread.has_own_generator) return thread.call.add_generator(RowKind::kInput, 0, 0, kUnknown);
  const Generators after = read_generators();
  for (uint32_t which = 0; which < after.size(); ++which) {
    if (after[which] == thread.generators_before[which]) continue;
    thread.call.add_generator(RowKind::kInput, thread.generators_before[which], which + 1, 0);
    thread.call.add_generator(RowKind::kOutput, after[which], which + 1, 0);
  }
}

void end(Recorder&, const Call& call) {
  if (!thread.call.is_open()) return;
  const bool reads_device = std::any_of(call.arguments.begin(), call.arguments.end(),
                                        [](const Operand& argument) { return !argument.on_host; });
  for (size_t index = 0; index < call.results.size(); ++index) {
    const bool may_be_on_its_way = reads_device && call.results[index].on_host;
    if (call.op->role == Role::kAllocate || index >= call.meaningful_results || may_be_on_its_way) {
      thread.call.add_unhashed(RowKind::kOutput, call.results[index]);
    } else {
      thread.call.add(RowKind::kOutput, call.results[index]);
    }
  }
  for (Operand argument : call.arguments) {
    const auto is_same = [&](const Operand& result) { return result.tensor == argument.tensor; };
    if (!argument.is_written() || std::any_of(call.results.begin(), call.results.end(), is_same))
      continue;
    if (!call.arguments_outlive) {
      thread.call.add_perhaps_freed(argument);
    } else if (describe_tensor(argument.tensor, argument.use, argument) == Found::kPlain) {
      thread.call.add(RowKind::kOutput, argument);
    }
  }
  if (call.op->draws) add_generators();
  thread.call.write();
}

void announce(Recorder&, const Operator& op) {
  thread.runs_backward |= op.role == Role::kBackwardNode;
}

const Check kCheck{&begin, &end, nullptr, &announce};

}  // namespace

void start_hash_log(nb::handle measure_with, nb::handle generators_from) {
  Recorder* recorder = Recorder::active();
  if (!recorder) throw std::runtime_error("nothing is being recorded");
  rings = &HashRings::of(*recorder);
  measure.set(measure_with);
  generators.set(generators_from);
}

void deliver_hashes(const std::vector<uint64_t>& tickets, const std::vector<uint32_t>& hashes) {
  for (size_t index = 0; index < tickets.size(); ++index) {
    rings.load()->deliver(tickets[index], hashes.at(index));
  }
}

void begin_hashed_step(int32_t step) {
  training_thread = this_thread();
  rings.load()->begin_step(step);
  is_in_step = true;
  add_check(kCheck, true);
}

void end_hashed_step() {
  if (!std::exchange(is_in_step, false)) return;
  remove_check(kCheck);
  // In a forked child, another thread may have held the rings' lock at the fork.
  if (Recorder::active()) rings.load()->end_step();
}

void hash_landmark(uint8_t kind, StringId name, uint32_t key, const std::vector<uintptr_t>& read,
                   const std::vector<uintptr_t>& written) {
  Recorder* recorder = Recorder::active();
  if (!recorder || !is_in_step || !is_hashed_thread()) return;
  CallRows call;
  call.begin(rings.load()->number_of({attributed_stack(*recorder), name, name, 0, kind, 0}), key);
  Operand operand;
  for (const uintptr_t tensor : read) {
    if (describe_tensor(tensor, Use::kRead, operand) == Found::kPlain)
      call.add(RowKind::kInput, operand);
  }
  for (const uintptr_t tensor : written) {
    if (describe_tensor(tensor, Use::kOverwrite, operand) == Found::kPlain)
      call.add_unhashed(RowKind::kOutput, operand);
  }
  call.write();
}

}  // namespace rankscope::values
