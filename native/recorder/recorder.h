// One dump with the tables that every source shares. Never destroyed: a callback on another thread
// may still hold it after the recording has stopped.
#pragma once

#include <atomic>
#include <mutex>

#include "recorder/clock.h"
#include "recorder/dump_file.h"
#include "recorder/stack_table.h"
#include "recorder/string_table.h"
#include "recorder/text_log.h"

namespace rankscope {

enum class SpanKind : uint8_t {  // as in core/model/span_kind.py
  kUser,
  kGarbageCollection,
  kGroupSetup,
  kCompile,
  kDataLoader,
  kOptimizer,
  kOperator,
  kBackward,
  kRuntime,
};

struct SpanRecord {
  Tick start;
  Tick end;
  uint32_t thread;
  StringId name;
  StackId stack;
  int32_t step;
  SpanKind kind;
  uint8_t padding[7];
};

// The kernel's id of the calling thread.
uint32_t this_thread();

class Recorder {
 public:
  // Throws std::system_error.
  static Recorder& create(const std::string& path, size_t bytes);

  // Null while nothing is being recorded, and in a forked child.
  static Recorder* active() { return active_.load(std::memory_order_acquire); }
  // The one that was last active in this process. How the process ended goes there.
  static Recorder* latest() { return latest_.load(std::memory_order_acquire); }

  void activate();
  void deactivate();
  // Gives back the file of one that will never be active again.
  void close();
  // As in DumpFile, for all of this process's dumps.
  static bool recover_from_fault(const void* address);

  Header& header() const { return file.header(); }
  int32_t step() const { return load_relaxed(header().step); }

  RecordId begin_span(SpanKind kind, StringId name, StackId stack) {
    return spans.push(SpanRecord{now(), 0, this_thread(), name, stack, step(), kind, {}});
  }

  void end_span(RecordId id) {
    if (auto* span = spans.find<SpanRecord>(id)) store_relaxed(span->end, now());
  }

  void add_anchor() { anchors_.push(take_anchor()); }

  DumpFile file;
  StringTable strings;
  StackTable stacks;
  Ring& spans;
  Ring& facts;  // JSON that is kept: who the process is, its groups, its exception
  Ring& notes;  // JSON of rare events, of which the newest are kept

 private:
  Recorder(const std::string& path, size_t bytes);
  static void after_fork_in_child();

  static std::atomic<Recorder*> active_;
  static std::atomic<Recorder*> latest_;
  static std::atomic<Recorder*> newest_;
  Recorder* const older_;
  Ring& anchors_;
};

}  // namespace rankscope
