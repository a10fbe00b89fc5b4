#include "operators/span_marks.h"

#include "device/progress.h"
#include "python/frame_walk.h"
#include "recorder/step_log.h"

namespace rankscope {
namespace {

// FSDP opens hundreds of scopes in a step, whose marks would evict those of the collectives.
constexpr uint32_t kMostPerStep = 128;
constexpr uint64_t kSpanLabel = uint64_t{1} << 56;

std::atomic<int32_t> counted_step{-1};
std::atomic<uint32_t> marked_in_step{0};
std::atomic<RecordId> open_spans[2 * kMostPerStep];

std::atomic<RecordId>& slot_of(RecordId span) { return open_spans[span % std::size(open_spans)]; }

// The label is read by summary/span_device_times.py.
void place(MarkKind kind, RecordId span) {
  DeviceProgress* progress = DeviceProgress::current();
  if (!progress || interpreter_is_exiting()) return;
  const uint64_t thread = this_thread() & 0xffffff;
  PyThreadState* released = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  progress->mark(kind, kSpanLabel | thread << 32 | (span & 0xffffffff), 0);
  if (released) PyEval_RestoreThread(released);
}

}  // namespace

void mark_span_begin(Recorder& recorder, RecordId span) {
  if (!detailed() || !span || !DeviceProgress::current()) return;
  if (counted_step.exchange(recorder.step()) != recorder.step()) marked_in_step = 0;
  if (marked_in_step >= kMostPerStep) return;
  ++marked_in_step;
  slot_of(span) = span;
  place(MarkKind::kBegin, span);
}

void mark_span_end(RecordId span) {
  if (!span || slot_of(span).load(std::memory_order_relaxed) != span) return;
  slot_of(span) = 0;
  place(MarkKind::kEnd, span);
}

}  // namespace rankscope
