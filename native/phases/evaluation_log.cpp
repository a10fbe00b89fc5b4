#include "phases/evaluation_log.h"

#include <pthread.h>

#include <map>
#include <utility>

#include "python/own_frames.h"
#include "python/stacks.h"
#include "torch/abi.h"

namespace rankscope {
namespace {

using namespace torch_abi;

constexpr uint32_t kEvaluationPhase = 1;  // as in core/model/phase.py

struct PhaseRecord {
  Tick start;
  Tick end;
  StackId stack;
  int32_t step;
  uint32_t kind;
  uint32_t padding;
};

enum class Stretch { kNone, kUndecided, kEvaluation };

struct EvaluationLog {
  std::mutex mutex;
  Recorder* recorder = nullptr;
  Ring* ring = nullptr;
  const PyObject* module_call = nullptr;
  bool (*is_grad_enabled)() = nullptr;
  std::atomic<uint32_t> training_thread{0};
  CallbackHandle probe = 0;

  Stretch stretch = Stretch::kNone;
  Tick start = 0;
  StackId stack = 0;
  bool seen_by_heartbeat = false;
  RecordId record = 0;
  Tick end_before_stretch = 0;

  static constexpr size_t kSites = 256;
  StackId sites_without_module[kSites] = {};
};

EvaluationLog& evaluation_log() {
  static EvaluationLog* instance = [] {
    // The probe is set under a lock of torch's, which a child must not inherit from the heartbeat.
    pthread_atfork([] { instance->mutex.lock(); }, [] { instance->mutex.unlock(); },
                   [] { new (instance) EvaluationLog; });
    return new EvaluationLog;
  }();
  return *instance;
}

bool is_training_thread(const EvaluationLog& log) {
  return log.training_thread.load(std::memory_order_relaxed) == this_thread();
}

bool is_inside_module(const EvaluationLog& log) {
  bool is_inside = false;
  search_frames(own_position().frame, [&](const PyObject* code, const char*) {
    return is_inside = code == log.module_call;
  });
  return is_inside;
}

void remove_probe(EvaluationLog& log) {
  if (log.probe) library().remove_callback(std::exchange(log.probe, 0));
}

// A loop that turns gradients off for each batch makes one record.
void begin_evaluation(EvaluationLog& log) {
  log.stretch = Stretch::kEvaluation;
  const int32_t step = log.recorder->step();
  auto* last = log.ring->find<PhaseRecord>(log.record);
  if (last && last->step == step && last->stack == log.stack) {
    log.end_before_stretch = last->end;
    store_relaxed(last->end, Tick{0});
  } else {
    log.end_before_stretch = log.start;
    log.record = log.ring->push(PhaseRecord{log.start, 0, log.stack, step, kEvaluationPhase, 0});
  }
}

// A stretch that turned out to be training is taken back, which leaves a record of no length.
void end_stretch(EvaluationLog& log, bool was_training) {
  remove_probe(log);
  const Stretch ended = std::exchange(log.stretch, Stretch::kNone);
  if (ended == Stretch::kUndecided) log.sites_without_module[log.stack % log.kSites] = log.stack;
  if (ended != Stretch::kEvaluation) return;
  if (auto* record = log.ring->find<PhaseRecord>(log.record)) {
    store_relaxed(record->end, was_training ? log.end_before_stretch : now());
  }
}

std::unique_ptr<ObserverContext> on_operator(const RecordFunction&) {
  EvaluationLog& log = evaluation_log();
  if (!is_training_thread(log) || !is_inside_module(log)) return nullptr;
  std::lock_guard lock(log.mutex);
  if (log.stretch != Stretch::kUndecided) return nullptr;
  if (log.is_grad_enabled()) {
    end_stretch(log, true);  // an optimizer's closure
  } else {
    remove_probe(log);
    begin_evaluation(log);
  }
  return nullptr;
}

void set_probe(EvaluationLog& log) {
  if (log.probe) return;
  RecordFunctionCallback callback{&on_operator, nullptr};
  callback.scopes[static_cast<int>(Scope::kOperator)] = true;
  log.probe = library().add_global_callback(callback);
}

void begin_stretch(EvaluationLog& log) {
  if (is_inside_module(log)) return;  // a frozen part of a model that is being trained
  log.stretch = Stretch::kUndecided;
  log.start = now();
  log.stack = current_stack(*log.recorder);
  log.seen_by_heartbeat = false;
  if (log.sites_without_module[log.stack % log.kSites] != log.stack) set_probe(log);
}

}  // namespace

void start_evaluations(PyObject* module_call) {
  static std::map<Recorder*, Ring*>& rings = *new std::map<Recorder*, Ring*>;
  Recorder* recorder = Recorder::active();
  if (!recorder) return;
  library();  // it may throw, which it must not do later
  EvaluationLog& log = evaluation_log();
  std::lock_guard lock(log.mutex);
  Ring*& ring = rings[recorder];
  if (!ring) {
    ring = &recorder->file.ring({"phases/evaluation", sizeof(PhaseRecord), 1 << 12,
                                 "start:tick,end:tick,stack:stack,step:i4,kind:u4"});
  }
  log.is_grad_enabled = function_named<bool()>("_ZN3c108GradMode10is_enabledEv");
  log.module_call = Py_NewRef(module_call);
  log.recorder = recorder;
  log.ring = ring;
  log.record = 0;
  std::fill_n(log.sites_without_module, log.kSites, 0);
  log.training_thread = this_thread();
}

void stop_evaluations() {
  EvaluationLog& log = evaluation_log();
  std::lock_guard lock(log.mutex);
  end_stretch(log, false);
  log.training_thread = 0;
  log.recorder = nullptr;
}

void grad_mode_switched(bool was_enabled, bool is_enabled) {
  EvaluationLog& log = evaluation_log();
  if (!(was_enabled || is_enabled) || !is_training_thread(log)) return;
  std::lock_guard lock(log.mutex);
  // If they were enabled in the middle of a stretch, something that we do not hook did that.
  end_stretch(log, was_enabled);
  if (!is_enabled) begin_stretch(log);
}

void update_made() {
  EvaluationLog& log = evaluation_log();
  std::lock_guard lock(log.mutex);
  if (!log.recorder) return;
  end_stretch(log, true);
  log.training_thread = this_thread();
}

bool is_evaluating() {
  EvaluationLog& log = evaluation_log();
  std::lock_guard lock(log.mutex);
  return log.stretch == Stretch::kEvaluation;
}

void probe_long_stretch() {
  EvaluationLog& log = evaluation_log();
  std::lock_guard lock(log.mutex);
  // The heartbeat outlives the interpreter, and torch's callbacks are being destroyed then.
  if (log.stretch != Stretch::kUndecided || load_relaxed(log.recorder->header().exited_at)) return;
  if (std::exchange(log.seen_by_heartbeat, true)) set_probe(log);
}

}  // namespace rankscope
