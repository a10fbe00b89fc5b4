#include "recorder/recorder.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace rankscope {
namespace {

thread_local uint32_t cached_thread_id = 0;

Ring& text_ring(DumpFile& file, const char* name, size_t chunks, SectionKind kind) {
  return file.ring({name, sizeof(TextChunk), chunks, "", kind});
}

}  // namespace

uint32_t this_thread() {
  uint32_t& id = cached_thread_id;
  if (!id) id = syscall(SYS_gettid);
  return id;
}

std::atomic<Recorder*> Recorder::active_{nullptr};
std::atomic<Recorder*> Recorder::latest_{nullptr};
std::atomic<Recorder*> Recorder::newest_{nullptr};

Recorder& Recorder::create(const std::string& path, size_t bytes) {
  static const int registered = pthread_atfork(nullptr, nullptr, &after_fork_in_child);
  (void)registered;
  auto* recorder = new Recorder(path, bytes);
  newest_ = recorder;
  return *recorder;
}

Recorder::Recorder(const std::string& path, size_t bytes)
    : file(path, bytes),
      strings(file),
      stacks(file),
      spans(file.ring({"spans", sizeof(SpanRecord), 1 << 15,
                       "start:tick,end:tick,thread:u4,name:string,stack:stack,step:i4,kind:u1"})),
      facts(text_ring(file, "facts", 1 << 13, SectionKind::kKept)),
      notes(text_ring(file, "notes", 1 << 12, SectionKind::kWrapping)),
      older_(newest_),
      anchors_(
          file.ring({"anchors", sizeof(Anchor), 1 << 12, "tick:u8,monotonic:i8,realtime:i8"})) {
  text_ring(file, "observations", 1 << 12, SectionKind::kWrapping);  // the watcher writes these
  // A second anchor gives the rate of the ticks, even if the process dies at once.
  while (read_clock_ns(CLOCK_MONOTONIC) - header().first_anchor.monotonic_ns < 200'000) {
  }
  add_anchor();
  file.publish();
}

void Recorder::activate() {
  store_relaxed(header().detached_at, 0);
  latest_ = this;
  active_ = this;
}

void Recorder::deactivate() {
  active_ = nullptr;
  add_anchor();
  store_relaxed(header().heartbeat, now());
  store_relaxed(header().detached_at, now());
}

void Recorder::close() {
  file.disown();
  strings.release_cache();
  stacks.release_cache();
}

bool Recorder::recover_from_fault(const void* address) {
  Recorder* recorder = newest_;
  while (recorder && !recorder->file.recover_from_fault(address)) recorder = recorder->older_;
  return recorder;
}

void Recorder::after_fork_in_child() {
  active_ = nullptr;
  latest_ = nullptr;
  cached_thread_id = 0;
  for (Recorder* recorder = newest_; recorder; recorder = recorder->older_) recorder->file.disown();
}

}  // namespace rankscope
