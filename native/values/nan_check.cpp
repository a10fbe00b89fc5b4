#include "values/nan_check.h"

#include <algorithm>

#include "operators/module_names.h"
#include "python/stacks.h"
#include "values/key_set.h"

namespace nb = nanobind;

namespace rankscope::values {
namespace {

struct Measured {
  uint64_t key;
  uintptr_t tensor;
  Finiteness state;
};

struct NodeEntry {
  uint64_t sequence_number;
  ForwardCall call;
};

constexpr size_t kNodes = 1 << 17;
// More new nodes than this belong to a time in which nobody was looking.
constexpr uint64_t kMostNodesOfOneCall = 4096;

Callback report, measure;
std::atomic<bool> measures_all{false};
std::atomic<StackId> compiled_call{0};
uint64_t (*next_sequence_number)() = nullptr;
NodeEntry nodes[kNodes];

KeySet& marks = *new KeySet;

// Of each argument, before the operator ran. kUnmeasured where that can be found out afterwards.
thread_local std::vector<Finiteness> before;

// The address of a storage alone is too soon used again.
uint64_t key_of(const Operand& operand) {
  return mix(mix(operand.storage, operand.base), operand.storage_bytes);
}

bool is_float(const Operand& operand) { return operand.type->float_bytes; }
// The NaN of some 8-bit floats is not among their largest bit patterns. Python measures those.
bool is_scannable(const Operand& operand) { return operand.on_host && operand.type->first_nan; }
bool is_scanned_here(const Operand& operand) { return is_scannable(operand) && !measures_all; }

bool is_marked(const Operand& operand) { return marks.contains(key_of(operand)); }

Measured measured(const Operand& operand) {
  const bool here = is_scanned_here(operand);
  return {key_of(operand), operand.tensor, here ? finiteness(operand) : Finiteness::kUnmeasured};
}

nb::list told(const std::vector<Measured>& tensors) {
  nb::list list;
  for (const Measured& one : tensors) {
    list.append(nb::make_tuple(one.key, one.tensor, static_cast<int>(one.state)));
  }
  return list;
}

bool is_overwritten(const Call& call, const Operand& input) {
  if (input.is_written() || !call.op->writes) return input.is_written();
  constexpr size_t kLongList = 16;  // as of a foreach operator, whose lists do not overlap
  return call.arguments.size() < kLongList && std::any_of(
                                                  call.arguments.begin(), call.arguments.end(),
                                                  [&](const Operand& other) {
                                                    return other.is_written() &&
                                                           other.storage == input.storage;
                                                  });
}

void begin(Recorder&, const Call& call) {
  before.assign(call.arguments.size(), Finiteness::kUnmeasured);
  if (call.op->role == Role::kRebind) return;
  std::vector<Measured> on_device;
  for (size_t index = 0; index < before.size(); ++index) {
    const Operand& argument = call.arguments[index];
    if (!argument.is_read() || !is_float(argument)) continue;
    if (!is_scanned_here(argument)) {
      on_device.push_back(measured(argument));
    } else if (!call.arguments_outlive || is_overwritten(call, argument)) {
      before[index] = finiteness(argument);
    }
  }
  if (!on_device.empty()) with_python([&] { measure.get()(told(on_device)); });
}

// An operator with no results writes to its arguments.
Measured measured_argument(const Call& call, Operand argument) {
  if (call.arguments_outlive) {
    const bool is_there = describe_tensor(argument.tensor, argument.use, argument) == Found::kPlain;
    return is_there ? measured(argument) : Measured{0, 0, Finiteness::kFinite};
  }
  // Of a boxed call's tensor on a device, nothing may be left to measure.
  return {key_of(argument), 0,
          is_scannable(argument) ? guarded_finiteness(argument) : Finiteness::kFinite};
}

std::vector<Measured> notable_outputs(const Call& call) {
  std::vector<Measured> outputs;
  for (const Operand& result : call.results) {
    if (!is_float(result) || call.op->role == Role::kReadByHost) continue;
    const bool has_values = call.op->role == Role::kCompute;
    const Measured output =
        has_values ? measured(result) : Measured{key_of(result), 0, Finiteness::kFinite};
    const bool is_whole = result.run_bytes == result.storage_bytes;
    if (output.state != Finiteness::kFinite || (is_whole && is_marked(result))) {
      outputs.push_back(output);
    }
  }
  for (const Operand& argument : call.arguments) {
    if (call.op->results || !argument.is_written() || !is_float(argument)) continue;
    const Measured output = measured_argument(call, argument);
    if (output.state != Finiteness::kFinite) outputs.push_back(output);
  }
  return outputs;
}

void end(Recorder&, const Call& call) {
  const Role role = call.op->role;
  if (role == Role::kRebind || role == Role::kWait || before.size() != call.arguments.size())
    return;
  const std::vector<Measured> outputs = notable_outputs(call);
  const bool has_fault = std::any_of(outputs.begin(), outputs.end(), [](const Measured& output) {
    return output.state != Finiteness::kFinite;
  });
  bool was_measured = false;
  std::vector<Measured> inputs;
  for (size_t index = 0; index < before.size(); ++index) {
    const Operand& argument = call.arguments[index];
    if (!argument.is_read() || !is_float(argument)) continue;
    was_measured |= !is_scanned_here(argument);
    // `numpy()` is called on huge and on mapped tensors, so only suspects are scanned for it.
    const bool is_scalar = argument.span_bytes == argument.type->bytes;
    const bool is_looked_at = role != Role::kCompute && (is_scalar || is_marked(argument));
    if (!is_scanned_here(argument) || !(has_fault || is_looked_at)) continue;
    Measured input{key_of(argument), 0, before[index]};
    if (input.state == Finiteness::kUnmeasured) input = measured_argument(call, argument);
    if (input.state != Finiteness::kFinite) inputs.push_back(input);
  }
  if (outputs.empty() && inputs.empty() && !was_measured) return;
  with_python([&] {
    report.get()(call.op->number, call.outermost->number, told(inputs), told(outputs),
                 call.has_non_finite_scalar);
  });
}

void note_new_nodes(Recorder& recorder, const Operator&) {
  thread_local uint64_t noted = 0;
  const uint64_t next = next_sequence_number();
  if (next == noted) return;
  const ForwardCall call{current_stack(recorder), innermost_module(own_position().frame, true)};
  for (noted = next - noted > kMostNodesOfOneCall ? next - 1 : noted; noted < next; ++noted) {
    nodes[noted % kNodes] = {noted, call};
  }
}

void announce(Recorder& recorder, const Operator& op) {
  if (op.role == Role::kCompiled) compiled_call = current_stack(recorder);
}

const Check kCheck{&begin, &end, &note_new_nodes, &announce};

}  // namespace

void start_nan_check(nb::handle report_to, nb::handle measure_with, bool measure_all) {
  next_sequence_number = torch_abi::function_named<uint64_t()>("_ZN2at15sequence_number4peekEv");
  report.set(report_to);
  measure.set(measure_with);
  measures_all = measure_all;
  compiled_call = 0;
  add_check(kCheck, true);
}

void stop_nan_check() {
  remove_check(kCheck);
  marks.clear();
}

nb::object told_tensor(uintptr_t tensor) {
  Operand operand;
  if (describe_tensor(tensor, Use::kRead, operand) != Found::kPlain || !is_float(operand)) {
    return nb::none();
  }
  return told({measured(operand)})[0];
}

uint64_t storage_key(uintptr_t tensor) {
  Operand operand;
  const bool is_plain = describe_tensor(tensor, Use::kRead, operand) == Found::kPlain;
  return is_plain && is_float(operand) ? key_of(operand) : 0;
}

void mark_storage(uint64_t key, bool marked) { marks.set(key, marked); }

ForwardCall forward_call(uint64_t sequence_number) {
  const NodeEntry& entry = nodes[sequence_number % kNodes];
  return entry.sequence_number == sequence_number ? entry.call : ForwardCall{};
}

StackId last_compiled_call() { return compiled_call; }

}  // namespace rankscope::values
