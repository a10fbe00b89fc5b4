#include "values/operand.h"

#include <algorithm>

#include "python/memory.h"
#include "recorder/id_cache.h"
#include "torch/boxed_tensors.h"

namespace rankscope::values {
namespace {

using torch_abi::TensorBody;

template <class T>
T read(uintptr_t object, size_t offset) {
  return field_at<T>(reinterpret_cast<const char*>(object), offset);
}

bool fold_axes(const TensorBody& body, Operand& operand) {
  constexpr size_t kMostDimensions = 16;
  if (body.dimensions > kMostDimensions) return false;
  Operand::Axis sorted[kMostDimensions];
  size_t count = 0;
  for (size_t dimension = 0; dimension < body.dimensions; ++dimension) {
    const Operand::Axis axis{body.sizes()[dimension],
                             body.strides()[dimension] * operand.type->bytes};
    if (axis.stride_bytes < 0) return false;
    if (axis.count == 1 || !axis.stride_bytes) continue;
    size_t at = count++;
    for (; at && sorted[at - 1].stride_bytes > axis.stride_bytes; --at) sorted[at] = sorted[at - 1];
    sorted[at] = axis;
  }
  operand.run_bytes = operand.span_bytes = operand.type->bytes;
  operand.axis_count = 0;
  for (size_t index = 0; index < count; ++index) {
    const Operand::Axis& axis = sorted[index];
    operand.span_bytes += (axis.count - 1) * axis.stride_bytes;
    Operand::Axis* last = operand.axis_count ? &operand.axes[operand.axis_count - 1] : nullptr;
    if (!last && static_cast<size_t>(axis.stride_bytes) <= operand.run_bytes) {
      operand.run_bytes = operand.span_bytes;
    } else if (last && axis.stride_bytes == last->count * last->stride_bytes) {
      last->count *= axis.count;
    } else if (operand.axis_count == Operand::kMostAxes) {
      return false;
    } else {
      operand.axes[operand.axis_count++] = axis;
    }
  }
  return true;
}

}  // namespace

Found describe_tensor(uintptr_t tensor, Use use, Operand& operand) {
  const auto keys = read<uint64_t>(tensor, layout.tensor_keys);
  if (!keys) return Found::kEmpty;  // an undefined tensor
  const auto& body = *reinterpret_cast<const TensorBody*>(tensor + layout.tensor_body);
  operand.storage = read<uintptr_t>(tensor, layout.tensor_storage);
  if (keys & ~layout.plain_keys || !operand.storage || !body.has_device ||
      body.device_type == layout.meta_device || body.type >= layout.types.size() ||
      !layout.types[body.type].bytes) {
    return Found::kWrapper;
  }
  if (!body.elements) return Found::kEmpty;
  operand.tensor = tensor;
  operand.type = &layout.types[body.type];
  operand.use = use;
  operand.on_host = body.device_type == 0;
  operand.device = body.device_index;
  operand.base = read<uintptr_t>(operand.storage, layout.storage_data);
  operand.storage_bytes = read<size_t>(operand.storage, layout.storage_bytes);
  if (!fold_axes(body, operand)) return Found::kWrapper;
  const size_t offset = body.storage_offset * operand.type->bytes;
  operand.address = operand.base + offset;
  // FSDP frees the storage of a parameter and leaves its shape as it was.
  const bool is_backed = operand.base && offset + operand.span_bytes <= operand.storage_bytes;
  return is_backed ? Found::kPlain : Found::kEmpty;
}

uint64_t geometry_of(uintptr_t tensor) {
  const auto& body = *reinterpret_cast<const TensorBody*>(tensor + layout.tensor_body);
  uint64_t hash = mix(7, body.type);
  for (size_t dimension = 0; dimension < body.dimensions; ++dimension) {
    const int64_t size = body.sizes()[dimension];
    hash = mix(hash, size << 32 ^ (size == 1 ? 0 : body.strides()[dimension]));
  }
  return hash;
}

bool add_operands(const Boxed& value, Use use, std::vector<Operand>& operands) {
  if (value.tag == layout.tensor_tag) {
    Operand operand;
    const Found found = describe_tensor(value.payload, use, operand);
    if (found == Found::kPlain && use != Use::kNone) operands.push_back(operand);
    return found != Found::kWrapper;
  }
  if (value.tag == layout.list_tag) {
    for (const Boxed& item : read<BoxedRange>(value.payload, layout.list_items)) {
      if (!add_operands(item, use, operands)) return false;
    }
  }
  return true;
}

}  // namespace rankscope::values
