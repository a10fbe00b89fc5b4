// Writes to a small ring from several threads until it is killed.
#include <unistd.h>

#include <thread>
#include <vector>

#include "recorder/recorder.h"

using namespace rankscope;

struct Record {
  uint64_t thread;
  uint64_t count;
  uint64_t echoes[6];  // each derived from the two above, so that a torn record shows
};

struct Promise {
  uint64_t last_id;
  uint64_t last_count;
};

int main(int, char** arguments) {
  Recorder& recorder = Recorder::create(arguments[1], size_t{32} << 20);
  Ring& ring = recorder.file.ring(
      {"test", sizeof(Record), 1 << 12, "thread:u8,count:u8,e0:u8,e1:u8,e2:u8,e3:u8,e4:u8,e5:u8"});
  Ring& promises = recorder.file.ring(
      {"promises", sizeof(Promise), 4, "last_id:u8,last_count:u8", SectionKind::kKept});
  std::vector<std::thread> threads;
  for (uint64_t thread = 0; thread < 3; ++thread) {
    auto* promise = promises.find<Promise>(promises.push(Promise{}));
    threads.emplace_back([&ring, promise, thread] {
      for (uint64_t count = 1;;) {
        Record record{thread, count, {}};
        for (uint64_t at = 0; at < 6; ++at) record.echoes[at] = count * (at + 2) + thread;
        if (const RecordId id = ring.push(record)) {
          store_release(promise->last_id, id);
          store_release(promise->last_count, count++);
        }
      }
    });
  }
  if (write(STDOUT_FILENO, "\n", 1) != 1) return 1;
  threads[0].join();
}
