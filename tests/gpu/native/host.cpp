// A process that records with the shipped C++ and no Python, so that it can run under sanitizers.
// It answers each line of its input with one line.
#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <functional>
#include <iostream>
#include <optional>
#include <sstream>
#include <thread>

#include "cupti/tracer.h"
#include "nccl/counters.h"
#include "nccl/plugin.h"
#include "nccl_standin.h"

#include "recorder/step_log.h"

using namespace rankscope;

namespace {

std::istringstream words;
Recorder* recorder;
CollectiveLog* collectives;
long (*standin)(const char*);
std::optional<NcclStandin> communicator;
std::mutex status_mutex;
std::string status;

template <class Value = long>
Value next() {
  Value value{};
  words >> value;
  return value;
}

std::string rest() {
  std::string text;
  std::getline(words >> std::ws, text);
  return text;
}

long record() {
  recorder = &Recorder::create(next<std::string>(), kDefaultDumpBytes);
  recorder->activate();
  collectives = new CollectiveLog(*recorder);
  begin_steps(static_cast<Detail>(next()));
  return collectives->add_group();
}

long load() {
  void* library = dlopen(next<std::string>().c_str(), RTLD_NOW);
  if (!library) throw std::runtime_error(dlerror());
  standin = reinterpret_cast<decltype(standin)>(dlsym(library, "standin"));
  return 0;
}

long play() {
  std::ifstream script(next<std::string>());
  for (std::string line; std::getline(script, line);) standin(line.c_str());
  return 0;
}

RecordId begin_call(uint8_t op, int32_t peer, uint16_t flags) {
  const RecordId id = collectives->issue({0, 0, 0, 0, 1, 0, 0, 0, 0, peer, 0, op, 0, flags});
  nccl::begin_call(id, peer);
  return id;
}

// As a DataLoader's worker that goes on to record. It fails unless the child keeps off CUPTI.
long fork_child() {
  const std::string path = next<std::string>();
  if (const pid_t child = fork()) {
    int result;
    waitpid(child, &result, 0);
    return result;
  }
  finish_step(53);
  cupti::detach();
  Recorder::create(path, kDefaultDumpBytes).activate();
  try {
    cupti::attach({1, 1, 1, 1}, false);
  } catch (const std::runtime_error&) {
    _exit(0);
  }
  _exit(1);
}

// The job's threads launch and switch detail, while CUPTI's thread and ours deliver.
long race_kernels() {
  const long launches = next();
  const auto launch = [&] {
    for (long count = 0; count < launches; ++count)
      standin(count % 50 ? "launch busy" : "new_buffer");
  };
  std::thread first(launch), second(launch);
  for (int step = 1; step < 10; ++step) standin("deliver"), finish_step(step);
  first.join();
  second.join();
  return 0;
}

// The host issues far ahead, while the proxy thread reports and the counters are read.
long race_collectives() {
  std::vector<std::atomic<void*>> tasks(next());
  std::thread proxy([&] {
    for (auto& task : tasks) {
      while (!task) std::this_thread::yield();
      void* first = communicator->start_channel(task);
      communicator->stop_channel(communicator->start_channel(task));
      communicator->stop_channel(first);
    }
  });
  for (auto& task : tasks) {
    const RecordId id = begin_call(1, -1, CollectiveRecord::kOnDevice);
    task = communicator->collective(2);
    nccl::end_call();
    nccl::follow_collective(id, 0, id);
  }
  proxy.join();
  return 0;
}

std::string dump_status(bool, bool) {
  std::lock_guard lock(status_mutex);
  return status;
}

template <class Work>
long on_proxy_thread(Work work) {
  void* result = nullptr;
  std::thread([&] { result = work(reinterpret_cast<void*>(next())); }).join();
  return reinterpret_cast<long>(result);
}

#define ACTION(...) [] { return __VA_ARGS__, 0L; }
#define QUERY(...) [] { return (long)(__VA_ARGS__); }

const std::map<std::string, std::function<long()>> kCommands = {
    {"record", record},
    {"load", load},
    {"play", play},
    {"fact", QUERY(push_text(recorder->facts, rest()))},
    {"step", ACTION(finish_step(next()))},
    {"now", QUERY(recorder->end_span(recorder->begin_span(SpanKind::kUser, 0, 0)), 0)},
    {"fork", fork_child},
    {"attach", QUERY(cupti::attach({next(), next(), next(), next()}, false))},
    {"detach", QUERY(cupti::detach())},
    {"abandon_cupti", ACTION(cupti::abandon())},
    {"terminate", ACTION(std::thread([] { throw std::runtime_error("CUDA error"); }).join())},
    {"cupti", QUERY(standin(rest().c_str()))},
    {"race_kernels", race_kernels},
    {"race_collectives", race_collectives},
    {"plugin", ACTION(nccl::set_plugin_log(next() ? collectives : nullptr))},
    {"communicator", ACTION(communicator.emplace(ncclProfiler_v4))},
    {"destroy", ACTION(communicator->destroy())},
    {"mask", QUERY(NcclStandin::mask)},
    {"begin",
     [] {
       const long op = next(), peer = next();
       return (long)begin_call(op, peer, next());
     }},
    {"end", ACTION(nccl::end_call())},
    {"collective", QUERY(communicator->collective(next()))},
    {"send", QUERY(communicator->message("Send", next()))},
    {"recv", QUERY(communicator->message("Recv", next()))},
    {"replay", [] { return on_proxy_thread([](void*) { return communicator->collective(1); }); }},
    {"start",
     [] { return on_proxy_thread([](void* task) { return communicator->start_channel(task); }); }},
    {"stop",
     [] {
       return on_proxy_thread(
           [](void* channel) { return communicator->stop_channel(channel), nullptr; });
     }},
    {"counters",
     ACTION(next() ? nccl::start_counters(*collectives, dump_status) : nccl::stop_counters())},
    {"status", ACTION(std::lock_guard(status_mutex), status = rest())},
    {"follow",
     [] {
       const long id = next();
       return (long)nccl::follow_collective(id, 0, next());
     }},
    {"abandon", ACTION(nccl::abandon_group(next()))},
    {"abort", ACTION(nccl::abort_group(next()))},
    {"pause", ACTION(nccl::pause_counters(next()))},
};

}  // namespace

int main() {
  for (std::string line; std::getline(std::cin, line);) {
    words = std::istringstream(line);
    try {
      std::cout << kCommands.at(next<std::string>())() << '\n';
    } catch (const std::runtime_error& error) {
      std::cout << error.what() << '\n';
    }
    if (recorder && line.rfind("cupti", 0) != 0) recorder->add_anchor();  // as the heartbeat does
    std::cout.flush();
  }
  _exit(0);  // our threads are meant to outlive `main`, and the statics of this file are not
}
