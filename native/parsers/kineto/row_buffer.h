// Rows of a trace that may be most of the machine's memory.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <new>

namespace rankscope::kineto {

// Unlike a vector it is resized with realloc, which moves pages instead of holding two copies.
template <typename Row>
class RowBuffer {
 public:
  RowBuffer() = default;
  RowBuffer(const RowBuffer&) = delete;
  RowBuffer& operator=(const RowBuffer&) = delete;
  ~RowBuffer() { std::free(rows_); }

  Row* begin() { return rows_; }
  Row* end() { return rows_ + size_; }
  size_t size() const { return size_; }

  void push_back(const Row& row) {
    if (size_ == capacity_) reserve(capacity_ * 2 + 256);
    rows_[size_++] = row;
  }

  void drop_last(size_t count) {
    size_ -= count;
    reserve(std::max<size_t>(size_, 1));
  }

 private:
  void reserve(size_t capacity) {
    void* moved = std::realloc(rows_, capacity * sizeof(Row));
    if (moved == nullptr) throw std::bad_alloc();
    rows_ = static_cast<Row*>(moved);
    capacity_ = capacity;
  }

  Row* rows_ = nullptr;
  size_t size_ = 0;
  size_t capacity_ = 0;
};

}  // namespace rankscope::kineto
