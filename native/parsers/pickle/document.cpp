#include "parsers/pickle/document.h"

#include <algorithm>
#include <string>

namespace rankscope::pickle {
namespace {

constexpr uint32_t kDeepestNesting = 100;
// Shared objects count at each use. Memory snapshots, which share the most, stay under 20.
constexpr uint64_t kMostValuesPerByte = 200;
constexpr uint64_t kValuesAlwaysAllowed = 1 << 20;

struct Extent {
  uint64_t values = 0;  // 0: not measured yet
  uint32_t height = 0;
};

class ShapeCheck {
 public:
  explicit ShapeCheck(const Document& document)
      : document_(document),
        most_values_(kValuesAlwaysAllowed + kMostValuesPerByte * document.byte_size()),
        extents_(document.container_count()) {}

  // A container that holds itself ends at the depth limit too.
  Extent measure(const Value& container, uint32_t depth) {
    Extent& known = extents_[container.number];
    if (depth + known.height > kDeepestNesting) {
      throw Refused("its data is nested more than " + std::to_string(kDeepestNesting) + " deep");
    }
    if (known.values != 0) return known;
    Extent extent{1, 1};
    for (const Value& item : document_.items(container)) {
      const Extent inner = item.is_container() ? measure(item, depth + 1) : Extent{1, 0};
      extent.values += inner.values;
      extent.height = std::max(extent.height, inner.height + 1);
      if (extent.values > most_values_) {
        throw Refused("its shared objects expand to more than " +
                      std::to_string(kMostValuesPerByte) + " values for each byte");
      }
    }
    return known = extent;
  }

 private:
  const Document& document_;
  const uint64_t most_values_;
  std::vector<Extent> extents_;
};

}  // namespace

void Document::check_shape() const {
  // Not only the root's: Python also builds, hashes and frees what a pickle then drops.
  ShapeCheck check(*this);
  for (size_t index = 0; index < containers_.size(); ++index) {
    check.measure({Kind::kList, 0, static_cast<int64_t>(index)}, 0);
  }
}

Value Document::find(const Value& dict, std::string_view key) const {
  if (dict.kind != Kind::kDict) return {};
  const Items pairs = items(dict);
  for (size_t index = 0; index < pairs.size; index += 2) {
    if (text(pairs[index]) == key) return pairs[index + 1];
  }
  return {};
}

}  // namespace rankscope::pickle
