// The part of pickle's stack machine that builds plain data, for protocols 2 to 5.
#include <algorithm>
#include <string>

#include "parsers/pickle/document.h"

namespace rankscope::pickle {
namespace {

// Named as in Python's pickletools.
enum Opcode : uint8_t {
  kMark = '(',
  kStop = '.',
  kPop = '0',
  kPopMark = '1',
  kProto = 0x80,
  kFrame = 0x95,
  kNone = 'N',
  kNewTrue = 0x88,
  kNewFalse = 0x89,
  kBinFloat = 'G',
  kBinInt = 'J',
  kBinInt1 = 'K',
  kBinInt2 = 'M',
  kLong1 = 0x8a,
  kBinUnicode = 'X',
  kShortBinUnicode = 0x8c,
  kBinBytes = 'B',
  kShortBinBytes = 'C',
  kEmptyList = ']',
  kAppend = 'a',
  kAppends = 'e',
  kEmptyDict = '}',
  kSetItem = 's',
  kSetItems = 'u',
  kEmptyTuple = ')',
  kTuple = 't',
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kEmptySet = 0x8f,
  kAddItems = 0x90,
  kFrozenSet = 0x91,
  kBinGet = 'h',
  kLongBinGet = 'j',
  kBinPut = 'q',
  kLongBinPut = 'r',
  kMemoize = 0x94,
  kGlobal = 'c',
  kInst = 'i',
  kStackGlobal = 0x93,
};

constexpr size_t kLongestName = 80;
constexpr size_t kLargestContainer = 1u << 30;

// A push is the machine's most common step, and std::vector's takes several times as long.
class Stack {
 public:
  size_t size() const { return size_; }
  const Value* begin() const { return values_.data(); }
  const Value* end() const { return values_.data() + size_; }
  const Value& operator[](size_t index) const { return values_[index]; }
  void cut_to(size_t size) { size_ = size; }

  // Each instruction pushes at most one value.
  void make_room() {
    if (size_ == values_.size()) values_.resize(2 * size_ + 64);
  }
  Value& push() { return values_[size_++]; }

 private:
  std::vector<Value> values_;
  size_t size_ = 0;
};

}  // namespace

class Machine {
 public:
  explicit Machine(Document& document)
      : document_(document),
        start_(reinterpret_cast<const uint8_t*>(document.bytes_.data())),
        next_(start_),
        end_(start_ + document.bytes_.size()) {}

  Value run() {
    while (true) {
      stack_.make_room();
      const uint8_t opcode = *take(1);
      // Half of a dump's instructions are this one, and a branch is cheaper than the jump table.
      if (opcode == kBinGet) {
        recall(read<1>());
        continue;
      }
      // clang-format off
      switch (opcode) {
        case kLongBinGet: recall(read<4>()); break;
        case kBinPut: remember(read<1>()); break;
        case kLongBinPut: remember(read<4>()); break;
        case kMemoize: remember(memo_.size()); break;
        case kNone: push({}); break;
        case kNewTrue: push_integer(1); break;
        case kNewFalse: push_integer(0); break;
        case kBinInt1: push_integer(read<1>()); break;
        case kBinInt2: push_integer(read<2>()); break;
        case kBinInt: push_integer(static_cast<int32_t>(read<4>())); break;
        case kLong1: push_long(read<1>()); break;
        case kBinFloat: push_bytes(Kind::kOpaque, 8); break;
        case kShortBinUnicode: push_bytes(Kind::kText, read<1>()); break;
        case kBinUnicode: push_bytes(Kind::kText, read<4>()); break;
        case kShortBinBytes: push_bytes(Kind::kOpaque, read<1>()); break;
        case kBinBytes: push_bytes(Kind::kOpaque, read<4>()); break;
        case kMark: marks_.push_back(stack_.size()); break;
        case kEmptyList: push(make(Kind::kList)); break;
        case kEmptyDict: push(make(Kind::kDict)); break;
        case kEmptySet: push(make(Kind::kSet)); break;
        case kEmptyTuple: push(make(Kind::kTuple)); break;
        case kAppend: fill(Kind::kList, below_top(1)); break;
        case kAppends: fill(Kind::kList, pop_mark()); break;
        case kSetItem: fill(Kind::kDict, below_top(2)); break;
        case kSetItems: fill(Kind::kDict, pop_mark()); break;
        case kAddItems: fill(Kind::kSet, pop_mark()); break;
        case kTuple: gather(Kind::kTuple, pop_mark()); break;
        case kTuple1: gather(Kind::kTuple, below_top(1)); break;
        case kTuple2: gather(Kind::kTuple, below_top(2)); break;
        case kTuple3: gather(Kind::kTuple, below_top(3)); break;
        case kFrozenSet: gather(Kind::kSet, pop_mark()); break;
        case kPop: stack_.cut_to(below_top(1)); break;
        case kPopMark: stack_.cut_to(pop_mark()); break;
        case kProto: take(1); break;
        case kFrame: need(read<8>()); break;
        case kStop: return stack_[below_top(1)];
        case kGlobal:
        case kInst: refuse_named_global();
        case kStackGlobal: refuse_stacked_global();
        default: damaged("an instruction that plain data does not need");
      }
      // clang-format on
    }
  }

 private:
  void need(uint64_t count) const {
    if (count > static_cast<uint64_t>(end_ - next_)) cut_short();
  }

  const uint8_t* take(uint64_t count) {
    need(count);
    next_ += count;
    return next_ - count;
  }

  template <size_t kBytes>
  uint64_t read() {
    return little_endian(take(kBytes), kBytes);
  }

  static uint64_t little_endian(const uint8_t* bytes, size_t count) {
    uint64_t number = 0;
    for (size_t index = 0; index < count; ++index) number |= uint64_t{bytes[index]} << (8 * index);
    return number;
  }

  void push(const Value& value) { stack_.push() = value; }
  void push_integer(int64_t number) { push({Kind::kInteger, 0, number}); }

  void push_long(size_t count) {
    const uint8_t* bytes = take(count);
    if (count > 8) return push({Kind::kOpaque, 0, 0});
    uint64_t number = little_endian(bytes, count);
    if (count > 0 && count < 8 && (bytes[count - 1] & 0x80)) number |= ~uint64_t{0} << (8 * count);
    push_integer(static_cast<int64_t>(number));
  }

  void push_bytes(Kind kind, uint64_t count) {
    push({kind, static_cast<uint32_t>(count), take(count) - start_});
  }

  // The stack's size without its top `count` values, which must lie above the last mark.
  size_t below_top(size_t count) const {
    if (stack_.size() < floor() + count) damaged("too few values");
    return stack_.size() - count;
  }

  size_t floor() const { return marks_.empty() ? 0 : marks_.back(); }

  size_t pop_mark() {
    if (marks_.empty()) damaged("an end with no start");
    const size_t mark = marks_.back();
    marks_.pop_back();
    return mark;
  }

  void recall(size_t slot) {
    if (slot >= memo_.size()) damaged("a reference to nothing");
    push(memo_[slot]);
  }

  // Every pickler numbers in order. Python would allocate a table as large as any number here.
  void remember(size_t slot) {
    if (slot != memo_.size()) damaged("an object numbered out of order");
    memo_.push_back(stack_[below_top(1)]);
  }

  Value make(Kind kind) {
    document_.containers_.emplace_back();
    return {kind, 0, static_cast<int64_t>(document_.containers_.size() - 1)};
  }

  void fill(Kind kind, size_t from) {
    if (from <= floor() || stack_[from - 1].kind != kind) damaged("items with no container");
    if (kind == Kind::kDict && (stack_.size() - from) % 2 != 0) damaged("a key with no value");
    move_items(stack_[from - 1], from);
  }

  void gather(Kind kind, size_t from) {
    const Value container = make(kind);
    move_items(container, from);
    push(container);
  }

  void move_items(Value target, size_t from) {
    auto& pool = document_.pool_;
    auto& container = document_.containers_[target.number];
    const size_t size = container.size + (stack_.size() - from);
    if (size > kLargestContainer) damaged("a container that is too large");
    if (container.size == 0) {
      container.start = pool.size();
      container.capacity = static_cast<uint32_t>(size);
      pool.insert(pool.end(), stack_.begin() + from, stack_.end());
    } else {
      // Python's pickler adds items in batches, so a container doubles when it has to move.
      if (size > container.capacity) {
        const size_t start = pool.size();
        pool.resize(start + 2 * size);
        std::copy_n(pool.begin() + container.start, container.size, pool.begin() + start);
        container.start = start;
        container.capacity = static_cast<uint32_t>(2 * size);
      }
      std::copy(stack_.begin() + from, stack_.end(),
                pool.begin() + container.start + container.size);
    }
    container.size = static_cast<uint32_t>(size);
    stack_.cut_to(from);
  }

  [[noreturn]] void refuse_named_global() {
    const std::string_view rest = document_.bytes_.substr(next_ - start_);
    const size_t split = rest.find('\n');
    if (split == rest.npos) cut_short();
    refuse_global(rest.substr(0, split),
                  rest.substr(split + 1, rest.find('\n', split + 1) - split - 1));
  }

  [[noreturn]] void refuse_stacked_global() {
    const size_t module = below_top(2);
    refuse_global(document_.text(stack_[module]), document_.text(stack_[module + 1]));
  }

  [[noreturn]] static void refuse_global(std::string_view module, std::string_view name) {
    std::string full = std::string(module.substr(0, kLongestName)) + "." +
                       std::string(name.substr(0, kLongestName));
    std::replace_if(full.begin(), full.end(), [](uint8_t c) { return c < ' ' || c > '~'; }, '?');
    throw NamesCode("the pickle names the global " + full +
                    ", so loading it could run code; only plain data is read");
  }

  [[noreturn]] static void cut_short() { throw Refused("the pickle is cut short"); }

  [[noreturn]] void damaged(const char* what) const {
    throw Refused("the pickle is damaged: " + std::string(what) + " before byte " +
                  std::to_string(next_ - start_));
  }

  Document& document_;
  const uint8_t* const start_;
  const uint8_t* next_;
  const uint8_t* const end_;
  Stack stack_;
  std::vector<Value> memo_;
  std::vector<size_t> marks_;
};

void Document::parse(std::string_view bytes) {
  bytes_ = bytes;
  root_ = {};
  containers_.clear();
  pool_.clear();
  // Growing step by step would copy everything several times. Untouched pages cost nothing.
  pool_.reserve(std::min<size_t>(bytes.size() / 2, 1 << 22));
  root_ = Machine(*this).run();
}

}  // namespace rankscope::pickle
