#include "operators/node_numbers.h"

#include <algorithm>
#include <array>
#include <functional>
#include <stdexcept>
#include <string_view>
#include <variant>

#include "recorder/background_thread.h"

namespace rankscope {
namespace {

using torch_abi::function_named;

using Words = std::array<int64_t, 512>;  // ten times the size of a RecordFunction
constexpr int64_t kMarker = 0x72616e6b73636f70;
constexpr char kProbeName[] = "rankscope";

std::function<void(void*)> find_before() {
  using Name = std::variant<std::string_view, std::reference_wrapper<const Words>>;
  try {
    auto* before = function_named<void(void*, Name, int64_t)>(
        "_ZN2at14RecordFunction6beforeESt7variantIJSt17basic_string_viewIcSt11char_traitsIcEESt17"
        "reference_wrapperIKN3c1014FunctionSchemaEEEEl");
    return [=](void* self) { before(self, std::string_view(kProbeName), kMarker); };
  } catch (const std::runtime_error&) {
    auto* before =
        function_named<void(void*, const char*, int64_t)>("_ZN2at14RecordFunction6beforeEPKcl");
    return [=](void* self) { before(self, kProbeName, kMarker); };
  }
}

Words filled_record_function() {
  auto* construct =
      function_named<void(void*, torch_abi::Scope)>("_ZN2at14RecordFunctionC1ENS_11RecordScopeE");
  auto* destroy = function_named<void(void*)>("_ZN2at14RecordFunctionD1Ev");
  const auto before = find_before();
  Words filled{};
  // On a thread of its own, so that a running torch.profiler does not see it.
  background_thread("rankscope-probe", [&] {
    alignas(64) Words object{};
    construct(&object, torch_abi::Scope::kOperator);
    before(&object);
    filled = object;
    destroy(&object);
  }).join();
  return filled;
}

}  // namespace

NodeNumbers NodeNumbers::find() {
  NodeNumbers numbers;
  try {
    const Words words = filled_record_function();
    const auto sequence = std::find(words.begin(), words.end(), kMarker);
    // The class ends with the forward thread, a handle, a flag, and a debug handle that is -1.
    const auto debug_handle = std::find(sequence, words.end(), -1);
    if (debug_handle == words.end() || debug_handle - sequence < 4) return numbers;
    numbers.current_thread_ =
        function_named<uint64_t()>("_ZN2at14RecordFunction15currentThreadIdEv");
    numbers.sequence_word_ = sequence - words.begin();
    numbers.forward_thread_word_ = debug_handle - words.begin() - 3;
  } catch (const std::runtime_error&) {  // a symbol is missing, or no thread can start
  }
  return numbers;
}

}  // namespace rankscope
