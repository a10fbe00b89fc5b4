#include "values/arguments.h"

#include <string_view>

#include "python/memory.h"
#include "recorder/id_cache.h"
#include "values/contents.h"

namespace rankscope::values {
namespace {

uint64_t hash_of_tensor(uintptr_t tensor) {
  Operand operand;
  if (describe_tensor(tensor, Use::kRead, operand) != Found::kPlain) return 0;
  return is_wrapped_number(tensor) ? checksum(operand, false) : geometry_of(tensor);
}

void add(const Boxed& value, Arguments& arguments) {
  const auto* object = reinterpret_cast<const char*>(value.payload);
  uint64_t content = 0;
  if (value.tag == layout.tensor_tag) {
    content = hash_of_tensor(value.payload);
  } else if (value.tag == layout.double_tag || value.tag == scalar_layout.int_tag) {
    content = value.payload;
  } else if (value.tag == scalar_layout.bool_tag) {
    content = value.payload & 1;
  } else if (value.tag == scalar_layout.string_tag) {
    content =
        std::hash<std::string_view>()(field_at<const char*>(object, scalar_layout.string_text));
  } else if (value.tag == layout.list_tag) {
    for (const Boxed& item : field_at<BoxedRange>(object, layout.list_items)) add(item, arguments);
  }
  arguments.has_generator |= value.tag == scalar_layout.generator_tag;
  arguments.hash = mix(arguments.hash + value.tag, content);
}

}  // namespace

Arguments hash_arguments(BoxedRange boxed) {
  Arguments arguments;
  for (const Boxed& value : boxed) add(value, arguments);
  return arguments;
}

bool is_wrapped_number(uintptr_t tensor) {
  const auto* object = reinterpret_cast<const char*>(tensor);
  const auto flags = field_at<uint8_t>(object, scalar_layout.wrapped_number_at);
  return flags >> scalar_layout.wrapped_number_bit & 1;
}

}  // namespace rankscope::values
