// Fixed-size records in the mapping, written by any thread without blocking or allocating.
//
// A slot is a commit word and a record. The word holds the record's id once the record is whole,
// so whenever the process dies, each slot is either valid or visibly not.
#pragma once

#include <cstring>
#include <type_traits>

#include "recorder/atomics.h"
#include "recorder/dump_format.h"

namespace rankscope {

class Ring {
 public:
  Ring(Section* section, void* data)
      : section_(section),
        words_(static_cast<uint64_t*>(data)),
        slot_words_(section->slot_bytes / 8),
        capacity_(section->bytes / section->slot_bytes),
        last_id_(section->kind == SectionKind::kKept ? capacity_ : kBusy - 1) {}

  template <class Record>
  RecordId push(const Record& record) {
    return write(claim(1), record);
  }

  // The first of `count` consecutive ids, each of which the caller then writes.
  RecordId claim(uint64_t count) { return add_relaxed(section_->head, count) + 1; }

  template <class Record>
  RecordId write(RecordId id, const Record& record) {
    static_assert(std::is_trivially_copyable_v<Record> && sizeof(Record) % 8 == 0);
    return write_words(id, &record, sizeof(Record) / 8);
  }

  RecordId write_words(RecordId id, const void* record, size_t count) {
    if (id > last_id_) return drop();
    uint64_t* slot = slot_of(id);
    // A writer that was descheduled for a whole lap meets a newer one here. Only one may go on.
    const uint64_t previous = __atomic_exchange_n(slot, kBusy, __ATOMIC_ACQ_REL);
    if (__builtin_expect(previous > id, false)) {
      if (previous != kBusy) store_release(*slot, previous);
      return drop();
    }
    for (size_t index = 0; index < count; ++index) {
      uint64_t word;
      std::memcpy(&word, static_cast<const char*>(record) + 8 * index, 8);
      store_relaxed(slot[1 + index], word);
    }
    store_release(*slot, id);
    return id;
  }

  // The record, or null once it is overwritten. Change it one field at a time, with store_relaxed.
  template <class Record>
  Record* find(RecordId id) const {
    uint64_t* slot = slot_of(id);
    const bool present = id && __atomic_load_n(slot, __ATOMIC_ACQUIRE) == id;
    return present ? reinterpret_cast<Record*>(slot + 1) : nullptr;
  }

  void prefetch(RecordId id) const { __builtin_prefetch(slot_of(id), 1); }

  RecordId drop(uint64_t count = 1) {
    add_relaxed(section_->lost, count);
    return 0;
  }

  uint64_t head() const { return load_relaxed(section_->head); }
  uint64_t capacity() const { return capacity_; }
  size_t record_words() const { return slot_words_ - 1; }

 private:
  static constexpr uint64_t kBusy = ~uint64_t{0};

  uint64_t* slot_of(RecordId id) const {
    return words_ + ((id - 1) & (capacity_ - 1)) * slot_words_;
  }

  Section* const section_;
  uint64_t* const words_;
  const size_t slot_words_;
  const uint64_t capacity_;  // a power of two
  const RecordId last_id_;
};

}  // namespace rankscope
