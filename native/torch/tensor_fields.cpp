#include "torch/tensor_fields.h"

#include <iterator>

namespace rankscope::torch_abi {
namespace {

constexpr size_t kLatestBodyOffset = 96;
constexpr uint16_t kFloat64 = 7;

// By c10::ScalarType, whose numbers are fixed because saved models hold them.
constexpr std::string_view kTypeNames[] = {"uint8",           "int8",
                                           "int16",           "int32",
                                           "int64",           "float16",
                                           "float32",         "float64",
                                           "complex32",       "complex64",
                                           "complex128",      "bool",
                                           "qint8",           "quint8",
                                           "qint32",          "bfloat16",
                                           "quint4x2",        "quint2x4",
                                           "bits1x8",         "bits2x4",
                                           "bits4x2",         "bits8",
                                           "bits16",          "float8_e5m2",
                                           "float8_e4m3fn",   "float8_e5m2fnuz",
                                           "float8_e4m3fnuz", "uint16",
                                           "uint32",          "uint64"};

}  // namespace

bool find_tensor_fields(uintptr_t tensor) {
  for (size_t offset = 8; offset <= kLatestBodyOffset; offset += 8) {
    const auto& body = *reinterpret_cast<const TensorBody*>(tensor + offset);
    if (body.dimensions != 2 || body.held[0] != 3 || body.held[1] != 5) continue;
    if (body.strides()[0] != 7 || body.elements != 15 || body.type != kFloat64) break;
    if (!body.has_device || body.device_type != 0) break;
    tensor_body_offset = offset;
    return true;
  }
  return false;
}

std::string_view type_name(const TensorBody& body) {
  return body.type < std::size(kTypeNames) ? kTypeNames[body.type] : "";
}

}  // namespace rankscope::torch_abi
