#include "operators/shapes.h"

#include <charconv>

#include "torch/tensor_fields.h"

namespace rankscope {
namespace {

using torch_abi::Argument;
using torch_abi::TensorBody;

constexpr size_t kMostTensors = 4, kMostDimensions = 8;

struct ShapeRecord {
  uint32_t number;
  StringId text;
};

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
  const std::string_view type = type_name(body);
  buffer.add(type.empty() ? "tensor" : type);
  buffer.add("[");
  for (size_t axis = 0; axis < std::min(body.dimensions, kMostDimensions); ++axis) {
    if (axis) buffer.add(", ");
    buffer.add(body.sizes()[axis]);
  }
  buffer.add(body.dimensions > kMostDimensions ? ", ...]" : "]");
}

}  // namespace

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
  if (!torch_abi::knows_tensor_fields()) return 0;
  Tensors tensors;
  uint64_t hash = 0;
  for (const Argument& argument : arguments) {
    if (argument.tag != Argument::kTensor) continue;
    const TensorBody* body = &torch_abi::body_of(argument.payload);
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
