// A pickle of plain data, decoded into a few flat arrays. Nothing here touches Python.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string_view>
#include <vector>

namespace rankscope::pickle {

// The input is damaged, unsafe or past a limit. The message is for the user.
struct Refused : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Loading it with Python's pickle would import or call something.
struct NamesCode : Refused {
  using Refused::Refused;
};

// Booleans are integers. kOpaque is a scalar that no reader needs: a float, bytes, a huge integer.
enum class Kind : uint32_t { kNone, kInteger, kText, kOpaque, kList, kTuple, kSet, kDict };

struct Value {
  Kind kind = Kind::kNone;
  uint32_t length = 0;  // of a text
  int64_t number = 0;   // an integer, the offset of a text, or the index of a container

  bool is_container() const { return kind >= Kind::kList; }
  bool is_sequence() const { return kind == Kind::kList || kind == Kind::kTuple; }
};

// A dict's items alternate between key and value.
struct Items {
  const Value* first = nullptr;
  size_t size = 0;

  const Value* begin() const { return first; }
  const Value* end() const { return first + size; }
  const Value& operator[](size_t index) const { return first[index]; }
};

class Document {
 public:
  // Texts point into `bytes`, which must outlive their use. Throws Refused.
  void parse(std::string_view bytes);

  // Refuses what would overflow the stack of a recursive walk, or make one run for ever.
  void check_shape() const;

  const Value& root() const { return root_; }
  size_t byte_size() const { return bytes_.size(); }
  size_t container_count() const { return containers_.size(); }

  // Empty for a value of another kind.
  std::string_view text(const Value& value) const {
    if (value.kind != Kind::kText) return {};
    return {bytes_.data() + value.number, value.length};
  }

  Items items(const Value& value) const {
    if (!value.is_container()) return {};
    const Container& container = containers_[value.number];
    return {pool_.data() + container.start, container.size};
  }

  // None if `dict` is no dict or lacks the key.
  Value find(const Value& dict, std::string_view key) const;

 private:
  friend class Machine;

  struct Container {
    size_t start = 0;
    uint32_t size = 0;
    uint32_t capacity = 0;
  };

  std::string_view bytes_;
  Value root_;
  std::vector<Container> containers_;
  std::vector<Value> pool_;
};

}  // namespace rankscope::pickle
