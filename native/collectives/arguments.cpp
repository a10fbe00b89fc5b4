#include "collectives/arguments.h"

#include "recorder/id_cache.h"
#include "torch/boxed_reduce_op.h"

namespace rankscope::collectives {
namespace {

using namespace torch_abi;

// The value is a tensor, a list of them, or a list of such lists.
template <class Visit>
void visit_tensors(const Argument& value, Visit& visit) {
  if (value.tag == Argument::kTensor) return visit(body_of(value.payload));
  for (const Argument& item : items_of(value)) visit_tensors(item, visit);
}

bool are_alike(const TensorBody& first, const TensorBody& second) {
  return first.type == second.type &&
         std::equal(first.sizes(), first.sizes() + first.dimensions, second.sizes(),
                    second.sizes() + second.dimensions);
}

void add_item(std::string& items, const std::string& item) {
  if (!items.empty()) items += ',';
  items += item;
}

// `["float32",[8,16],2]`
std::string run_text(const TensorBody& body, size_t repeats) {
  std::string sizes;
  for (size_t axis = 0; axis < body.dimensions; ++axis) {
    add_item(sizes, std::to_string(body.sizes()[axis]));
  }
  return "[\"" + std::string(type_name(body)) + "\",[" + sizes + "]," + std::to_string(repeats) +
         "]";
}

}  // namespace

template <class Visit>
void CallArguments::for_each_tensor(Operator::Position position, Visit&& visit) const {
  if (position) visit_tensors(first_[*position], visit);
}

template <class Visit>
void CallArguments::for_each_split(Operator::Position position, Visit&& visit) const {
  if (!position) return;
  for (const Argument& split : items_of(first_[*position])) visit(int64_t(split.payload));
}

uintptr_t CallArguments::process_group() const {
  return reinterpret_cast<uintptr_t>(object_in(first_[op_.process_group].payload));
}

const TensorBody* CallArguments::first_tensor() const {
  const TensorBody* first = nullptr;
  for (const Operator::Position position : {op_.reads, op_.writes, Operator::Position(0)}) {
    for_each_tensor(position, [&](const TensorBody& body) { first = first ? first : &body; });
    if (first) break;
  }
  return first;
}

std::optional<uint64_t> CallArguments::hash() const {
  uint64_t hash = op_.reduce_op ? 1 + reduce_op_in(first_[*op_.reduce_op].payload) : 0;
  bool is_known = true;
  for (const Operator::Position position : {op_.reads, op_.writes}) {
    hash = mix(hash, ~uint64_t{0});
    for_each_tensor(position, [&](const TensorBody& body) {
      is_known &= body.has_device && !type_name(body).empty();
      hash = mix(mix(hash, 1), body.dimensions << 16 | body.type);
      for (size_t axis = 0; axis < body.dimensions; ++axis) hash = mix(hash, body.sizes()[axis]);
    });
  }
  for (const Operator::Position position : {op_.input_splits, op_.output_splits}) {
    hash = mix(hash, ~uint64_t{0});
    for_each_split(position, [&](int64_t split) { hash = mix(hash, split); });
  }
  return is_known ? std::optional(hash) : std::nullopt;
}

std::string CallArguments::text(const std::vector<std::string>& reduce_op_names) const {
  std::string reduce_op;
  if (op_.reduce_op) {
    const size_t number = reduce_op_in(first_[*op_.reduce_op].payload);
    reduce_op = number < reduce_op_names.size() ? reduce_op_names[number] : std::to_string(number);
  }
  return "[" + tensors_text(op_.reads) + "," + tensors_text(op_.writes) + ",\"" + reduce_op +
         "\"," + splits_text(op_.input_splits) + "," + splits_text(op_.output_splits) + "]";
}

std::string CallArguments::tensors_text(Operator::Position position) const {
  std::string runs;
  const TensorBody* repeated = nullptr;
  size_t repeats = 0;
  for_each_tensor(position, [&](const TensorBody& body) {
    if (repeated && !are_alike(*repeated, body)) {
      add_item(runs, run_text(*repeated, repeats));
      repeats = 0;
    }
    repeated = &body;
    ++repeats;
  });
  if (repeated) add_item(runs, run_text(*repeated, repeats));
  return "[" + runs + "]";
}

std::string CallArguments::splits_text(Operator::Position position) const {
  std::string splits;
  for_each_split(position, [&](int64_t split) { add_item(splits, std::to_string(split)); });
  return "[" + splits + "]";
}

}  // namespace rankscope::collectives
