// The bytes of a dump. docs/dump-format.md describes them and core/dump/layout.py mirrors them.
#pragma once

#include <cstddef>
#include <cstdint>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "dumps are little-endian");

namespace rankscope {

using Tick = uint64_t;      // 0 means "not yet"
using RecordId = uint64_t;  // from 1 in each ring; 0 means "dropped"
using StringId = uint32_t;  // 0 means "unknown"
using StackId = uint32_t;   // 0 means "unknown"

inline constexpr char kMagic[8] = {'\x89', 'R', 'S', 'C', 'O', 'P', 'E', '\n'};
inline constexpr uint32_t kFormatVersion = 1;
inline constexpr size_t kDefaultDumpBytes = size_t{32} << 20;
inline constexpr size_t kMostSections = 95;

enum class SectionKind : uint32_t { kBytes = 0, kWrapping = 1, kKept = 2 };

struct Section {
  char name[24];
  SectionKind kind;
  uint32_t slot_bytes;
  uint64_t offset;
  uint64_t bytes;
  uint64_t head;  // slots claimed so far
  uint64_t lost;  // records refused; those lost to wrap-around follow from `head`
  char columns[448];
};

struct Anchor {
  Tick tick;
  int64_t monotonic_ns;
  int64_t realtime_ns;
};

struct Header {
  char magic[8];
  uint32_t version;
  uint32_t section_count;
  uint64_t file_bytes;
  Anchor first_anchor;
  Tick heartbeat;
  int64_t step;
  Tick detached_at;
  Tick exited_at;
  Tick signalled_at;
  int32_t exit_code;  // -1 until it is known
  StackId exit_stack;
  int32_t signal;
  int32_t signal_sender;
  StackId signal_stack;
  uint32_t signal_thread;
  uint64_t activity;  // changes whenever a collective is issued or ends, or a mark is reached
  Tick device_polled_at;
  char unused[384];
  Section sections[kMostSections];
};

static_assert(sizeof(Section) == 512 && offsetof(Header, sections) == 512);
static_assert(sizeof(Header) == 48 << 10);

}  // namespace rankscope
