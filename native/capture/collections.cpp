#include "capture/collections.h"

#include <utility>

#include "python/stacks.h"

namespace rankscope {
namespace {

// The youngest generation is collected all the time, and would flood the ring.
constexpr int64_t kShortestNs = 100'000;

// One collection runs at a time, under the GIL.
Tick began = 0;
int64_t began_ns = 0;

}  // namespace

void on_collection(nanobind::handle phase, nanobind::handle info) {
  if (PyUnicode_CompareWithASCIIString(phase.ptr(), "start") == 0) {
    began = now();
    began_ns = read_clock_ns(CLOCK_MONOTONIC);
    return;
  }
  const Tick start = std::exchange(began, 0);
  Recorder* recorder = Recorder::active();
  if (!recorder || !start || read_clock_ns(CLOCK_MONOTONIC) - began_ns < kShortestNs) return;
  char name[] = "gc generation 0";
  if (PyObject* generation = PyDict_GetItemString(info.ptr(), "generation")) {
    name[sizeof name - 2] += PyLong_AsLong(generation);
  }
  recorder->spans.push(SpanRecord{start,
                                  now(),
                                  this_thread(),
                                  recorder->strings.intern(name),
                                  current_stack(*recorder),
                                  recorder->step(),
                                  SpanKind::kGarbageCollection,
                                  {}});
}

}  // namespace rankscope
