// Interned strings, kept for the whole run. Async-signal-safe.
#pragma once

#include <string_view>

#include "recorder/dump_file.h"
#include "recorder/id_cache.h"

namespace rankscope {

class StringTable {
 public:
  static constexpr size_t kLongest = 4096;

  explicit StringTable(DumpFile& file);

  // Names that a job makes up as it goes ("batch 1234") cannot use the last quarter of the table.
  // That is kept for the files and functions of stacks, which verdicts need.
  StringId intern(std::string_view text) { return intern(text, section_.bytes / 4 * 3); }
  StringId intern_for_frame(std::string_view text) { return intern(text, section_.bytes); }

  void release_cache() { ids_.release(); }

 private:
  StringId intern(std::string_view text, uint64_t usable_bytes);

  Section& section_;
  char* const data_;
  IdCache ids_;
};

}  // namespace rankscope
