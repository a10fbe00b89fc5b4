// The memory-mapped file of one process, from which sources carve their sections.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "recorder/ring.h"

namespace rankscope {

struct RingSpec {
  // The table that it fills, or "table/part" where several rings fill one.
  std::string name;
  size_t record_bytes;
  // A power of two. It holds for a dump of the default size, and scales with the dump.
  size_t capacity;
  // The record's fields in order, without padding between them: "start:tick,name:string,step:i4".
  // Types are tick (8 bytes), string and stack (4 bytes), i1 to i8, u1 to u8, f4 and f8.
  std::string columns;
  // kKept refuses records once it is full, so those that it has can be updated for ever.
  SectionKind kind = SectionKind::kWrapping;
};

class DumpFile {
 public:
  // Throws std::system_error.
  DumpFile(const std::string& path, size_t bytes);
  DumpFile(const DumpFile&) = delete;

  Header& header() const { return *header_; }

  // The ring of that name, made on first use. Throws std::length_error if the dump has no room.
  Ring& ring(const RingSpec& spec);
  Section& add_bytes(const std::string& name, size_t bytes_at_default_size);
  char* data_of(const Section& section) const;
  size_t scaled(size_t at_default_size) const;

  // Makes the file recognisable. Until then a reader takes it for one that is half-written.
  void publish();

  // Closes the file. Every pointer into the mapping stays valid, but leads to blank private memory.
  void disown();
  // Whether a SIGBUS was this file's doing. If so, writers go on in private memory.
  // Async-signal-safe.
  bool recover_from_fault(const void* address);

 private:
  bool leave_file();
  Section& add_section(const RingSpec& spec, size_t slot_bytes, size_t bytes);

  const size_t bytes_;
  int descriptor_ = -1;
  std::atomic<bool> has_failed_{false};
  Header* header_ = nullptr;
  size_t used_ = sizeof(Header);
  std::mutex mutex_;
  std::map<std::string, std::unique_ptr<Ring>> rings_;
};

}  // namespace rankscope
