// Everything that threads share in a recorder, used at once, for ThreadSanitizer to judge.
#include <cstdio>
#include <string>
#include <thread>
#include <vector>

#include "recorder/collective_log.h"
#include "recorder/step_log.h"

using namespace rankscope;

int main(int, char** arguments) {
  constexpr int kThreads = 6, kRounds = 20'000;
  Recorder& recorder = Recorder::create(arguments[1], size_t{4} << 20);
  recorder.activate();
  begin_steps(Detail::kSampled);
  // So small that writers lap each other all the time.
  Ring& tiny = recorder.file.ring({"tiny", sizeof(Anchor), 32, "a:u8,b:i8,c:i8"});
  auto* log = new CollectiveLog(recorder);
  const auto group = static_cast<uint32_t>(log->add_group());
  std::mutex stands_in_for_the_gil;
  std::vector<std::thread> threads;
  for (int thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([&] {
      for (int round = 0; round < kRounds; ++round) {
        tiny.push(Anchor{now(), round, round});
        const StringId name = recorder.strings.intern("name " + std::to_string(round % 500));
        const StackId stack =
            recorder.stacks.intern({0, name, name, round % 7}, StackPriority::kEvidence);
        recorder.end_span(recorder.begin_span(SpanKind::kUser, name, stack));
        push_text(recorder.notes, std::string(round % 300, 'x'));
        std::unique_lock lock(stands_in_for_the_gil);
        const RecordId id = log->issue({0, 0, 0, 0, group, 0, stack, 0, 0, -1, 0, 1, 0, 0});
        lock.unlock();
        log->mark(id, CollectiveState::kStarted);
        if (round % 1000) log->mark(id, CollectiveState::kDone);
        if (round % 100 == 0) finish_step(round / 100);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  std::printf("%llu\n", static_cast<unsigned long long>(tiny.head()));
}
