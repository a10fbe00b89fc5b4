#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "module.h"
#include "operators/module_names.h"
#include "values/access_check.h"
#include "values/forward_watch.h"
#include "values/hash_log.h"
#include "values/nan_check.h"
#include "values/norms.h"
#include "values/write_sites.h"

namespace nb = nanobind;

namespace rankscope::values {
namespace {

nb::bytes peek(uintptr_t address, size_t bytes) {
  std::vector<char> buffer(bytes);
  const bool is_there = GuardedMemory::view(address, bytes, buffer.data());
  return nb::bytes(buffer.data(), is_there ? bytes : 0);
}

void set_layout(size_t call_inputs, size_t call_outputs, size_t tensor_storage, size_t tensor_body,
                size_t tensor_keys, size_t storage_data, size_t storage_bytes, size_t list_items,
                uint32_t tensor_tag, uint32_t double_tag, uint32_t list_tag, uint64_t plain_keys,
                int8_t meta_device) {
  layout = {call_inputs,  call_outputs,  tensor_storage, tensor_body, tensor_keys,
            storage_data, storage_bytes, list_items,     tensor_tag,  double_tag,
            list_tag,     plain_keys,    meta_device,    {}};
}

void add_type(size_t number, uint8_t bytes, uint8_t float_bytes, uint64_t first_non_finite,
              uint64_t first_nan) {
  layout.types.at(number) = {bytes, float_bytes, first_non_finite, first_nan};
}

nb::object extent(uintptr_t tensor) {
  Operand operand;
  if (describe_tensor(tensor, Use::kRead, operand) != Found::kPlain) return nb::none();
  return told_extent(operand);
}

std::optional<uint32_t> checksum_of(uintptr_t tensor, bool sampled) {
  Operand operand;
  const Found found = describe_tensor(tensor, Use::kRead, operand);
  if (found != Found::kPlain || !operand.on_host) return std::nullopt;
  return checksum(operand, sampled);
}

bool is_on_host(uintptr_t tensor, Operand& operand) {
  return tensor && describe_tensor(tensor, Use::kRead, operand) == Found::kPlain && operand.on_host;
}

// (-1, 0) for what is not in host memory.
std::vector<std::pair<double, uint32_t>> norms_and_checksums(
    const std::vector<uintptr_t>& tensors) {
  std::vector<std::pair<double, uint32_t>> measures(tensors.size(), {-1, 0});
  for (size_t index = 0; index < tensors.size(); ++index) {
    Operand operand;
    if (is_on_host(tensors[index], operand))
      measures[index] = {norm(operand), checksum(operand, false)};
  }
  return measures;
}

nb::object resample(WeightSample& sample, uintptr_t weight, uintptr_t gradient) {
  Operand weights, gradients;
  if (!is_on_host(weight, weights)) return nb::none();
  const Update update =
      sample.retake(weights, is_on_host(gradient, gradients) ? &gradients : nullptr);
  return nb::make_tuple(update.norm, update.moved_share);
}

void bind(nb::module_& module) {
  module.def("can_peek", &GuardedMemory::prepare);
  module.def("peek", &peek);
  module.def("probe", &probe);
  module.def("set_layout", &set_layout);
  module.def("add_type", &add_type);
  module.def("set_describer", &set_describer);
  module.def("unobserved", [](nb::handle work) {
    const Unobserved unobserved;
    return work();
  });
  module.def("inside_functional_collective", &inside_functional_collective);
  module.def("inside_operator", &inside_operator);
  module.def("current_module", [] { return innermost_module(own_position().frame, true); });
  module.def("capsule",
             [](uintptr_t address) { return nb::capsule(reinterpret_cast<void*>(address)); });
  module.def("extent", &extent);
  module.def("checksum", &checksum_of);

  module.def("norms_and_checksums", &norms_and_checksums);
  nb::class_<WeightSample>(module, "WeightSample").def(nb::init<>()).def("retake", &resample);
  module.def("start_forward_watch", &start_forward_watch);
  module.def("watch_forward", &watch_forward);

  module.def("set_scalar_layout", [](uint32_t int_tag, uint32_t bool_tag, uint32_t string_tag,
                                     uint32_t generator_tag, size_t text, size_t at, size_t bit) {
    scalar_layout = {int_tag, bool_tag, string_tag, generator_tag, text, at, bit};
  });
  module.def("start_hash_log", &start_hash_log);
  module.def("begin_hashed_step", &begin_hashed_step);
  module.def("end_hashed_step", &end_hashed_step);
  module.def("hash_landmark", &hash_landmark);
  module.def("deliver_hashes", &deliver_hashes);

  module.def("start_nan_check", &start_nan_check);
  module.def("stop_nan_check", &stop_nan_check);
  module.def("told_tensor", &told_tensor);
  module.def("storage_key", &storage_key);
  module.def("mark_storage", &mark_storage);
  module.def("last_compiled_call", &last_compiled_call);
  module.def("forward_call", [](uint64_t sequence_number) {
    const ForwardCall call = forward_call(sequence_number);
    return std::tuple(call.stack, call.module);
  });

  module.def("start_write_sites", &start_write_sites);
  module.def("stop_write_sites", &stop_write_sites);
  module.def("take_write_sites", &take_write_sites);
  module.def("written_by", &written_by);
  module.def("backward_nodes_run", &backward_nodes_run);

  module.def("start_access_check", &start_access_check);
  module.def("stop_access_check", &stop_access_check);
  module.def("watch_storage", &watch_storage);
}

const Submodule kRegistered("values", &bind);

}  // namespace
}  // namespace rankscope::values
