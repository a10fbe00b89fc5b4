#include "operators/shapes.h"

#include <charconv>
#include <iterator>

namespace rankscope {
namespace {

using torch_abi::Argument;
using torch_abi::TensorBody;

constexpr size_t kMostTensors = 4, kMostDimensions = 8;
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

struct ShapeRecord {
  uint32_t number;
  StringId text;
};

std::atomic<size_t> body_offset{0};

// Operators run where nothing may allocate.
class TextBuffer {
 public:
  void add(std::string_view text) { length_ += text.copy(letters_ + length_, kRoom - length_); }
  void add(int64_t number) {
    length_ = std::to_chars(letters_ + length_, letters_ + kRoom, number).ptr - letters_;
  }
  std::string_view text() const { return {letters_, length_}; }

 private:
  static constexpr size_t kRoom = 256;
  char letters_[kRoom] = {};
  size_t length_ = 0;
};

// `float32[8, 16]`
void describe(const TensorBody& body, TextBuffer& buffer) {
  buffer.add(body.type < std::size(kTypeNames) ? kTypeNames[body.type] : "tensor");
  buffer.add("[");
  for (size_t axis = 0; axis < std::min(body.dimensions, kMostDimensions); ++axis) {
    if (axis) buffer.add(", ");
    buffer.add(body.sizes()[axis]);
  }
  buffer.add(body.dimensions > kMostDimensions ? ", ...]" : "]");
}

}  // namespace

bool find_tensor_fields(uintptr_t tensor) {
  for (size_t offset = 8; offset <= kLatestBodyOffset; offset += 8) {
    const auto& body = *reinterpret_cast<const TensorBody*>(tensor + offset);
    if (body.dimensions != 2 || body.held[0] != 3 || body.held[1] != 5) continue;
    if (body.strides()[0] != 7 || body.elements != 15 || body.type != kFloat64) break;
    if (!body.has_device || body.device_type != 0) break;
    body_offset = offset;
    return true;
  }
  return false;
}

bool knows_tensor_fields() { return body_offset.load(std::memory_order_relaxed) != 0; }

struct ShapeTable::Tensors {
  const TensorBody* bodies[kMostTensors];
  size_t count = 0;
};

ShapeTable::ShapeTable(Recorder& recorder)
    : recorder_(recorder),
      ring_(recorder.file.ring(
          {"shapes", sizeof(ShapeRecord), 1 << 13, "number:u4,text:string", SectionKind::kKept})),
      numbers_(2 * ring_.capacity()) {}

uint16_t ShapeTable::intern(torch_abi::Arguments arguments) {
  const size_t offset = body_offset.load(std::memory_order_relaxed);
  if (!offset) return 0;
  Tensors tensors;
  uint64_t hash = 0;
  for (const Argument& argument : arguments) {
    if (argument.tag != Argument::kTensor) continue;
    const auto* body = reinterpret_cast<const TensorBody*>(argument.payload + offset);
    if (!body->has_device) continue;  // an undefined tensor, such as a missing bias
    hash = mix(hash, body->dimensions << 16 | body->type);
    for (size_t axis = 0; axis < body->dimensions; ++axis) hash = mix(hash, body->sizes()[axis]);
    tensors.bodies[tensors.count++] = body;
    if (tensors.count == kMostTensors) break;
  }
  if (!tensors.count) return 0;
  if (const auto known = numbers_.find(hash)) return *known;
  return add(tensors, hash);
}

// A job whose lengths keep changing fills the ring. That is no loss to report, and the limit keeps
// its shapes from crowding the names of operators out of the table of strings.
[[gnu::noinline]] uint16_t ShapeTable::add(const Tensors& tensors, uint64_t hash) {
  const uint64_t room = std::min<uint64_t>(ring_.capacity(), UINT16_MAX);
  if (used_.load(std::memory_order_relaxed) >= room) return 0;
  const uint32_t number = ++used_;
  if (number > room) return 0;
  TextBuffer buffer;
  for (size_t index = 0; index < tensors.count; ++index) {
    if (index) buffer.add(" ");
    describe(*tensors.bodies[index], buffer);
  }
  ring_.push(ShapeRecord{number, recorder_.strings.intern(buffer.text())});
  numbers_.insert(hash, number);
  return number;
}

}  // namespace rankscope
