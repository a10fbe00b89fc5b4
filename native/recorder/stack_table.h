// Interned stacks, kept for the whole run as a tree of frames. Async-signal-safe.
#pragma once

#include "recorder/dump_file.h"
#include "recorder/id_cache.h"

namespace rankscope {

// Samples of a long import or compile could fill the table, so they get only a part of it.
enum class StackPriority { kSample, kEvidence };

struct StackNode {
  StackId caller;
  StringId file;
  StringId function;
  int32_t line;
};

class StackTable {
 public:
  explicit StackTable(DumpFile& file)
      : nodes_(file.ring({"stacks", sizeof(StackNode), 1 << 17,
                          "caller:u4,file:u4,function:u4,line:i4", SectionKind::kKept})),
        ids_(nodes_.capacity() * 4) {}

  // 0 if there is no room.
  StackId intern(const StackNode& node, StackPriority priority) {
    const uint64_t hash = mix(mix(1, uint64_t{node.caller} << 32 | node.file),
                              uint64_t{node.function} << 32 | static_cast<uint32_t>(node.line));
    if (const auto known = ids_.find(hash)) return *known;
    if (!has_room(priority)) return nodes_.drop();
    const StackId id = nodes_.push(node);
    if (id) ids_.insert(hash, id);
    return id;
  }

  // Shortcuts from the hash of the interpreter's own frames, which spare us decoding them.
  std::optional<StackId> recall(uint64_t hash) const { return ids_.find(hash); }
  void remember(uint64_t hash, StackId id) { ids_.insert(hash, id); }

  void release_cache() { ids_.release(); }

 private:
  bool has_room(StackPriority priority) const {
    return nodes_.head() < nodes_.capacity() / (priority == StackPriority::kSample ? 2 : 1);
  }

  Ring& nodes_;
  IdCache ids_;
};

}  // namespace rankscope
