#include "operators/operator_log.h"

#include <utility>

#include "operators/module_names.h"
#include "operators/node_numbers.h"
#include "operators/shapes.h"
#include "python/frame_walk.h"
#include "python/stacks.h"
#include "recorder/step_log.h"
#include "torch/tensor_fields.h"

namespace rankscope {
namespace {

using namespace torch_abi;

// The engine opens this around each node, its hooks and the summing of its results.
constexpr std::string_view kEngineScope = "autograd::engine::evaluate_function: ";

// Without steps, operators have shapes while the ring holds them all, and then in some turns only.
constexpr uint64_t kOperatorsInTurn = 4096;
constexpr uint64_t kShapesEveryTurns = 17;

struct Origin {
  StackId stack;
  StringId module;
};

struct OperatorRecord {
  Tick start;
  Tick end;
  int64_t correlation;
  Origin origin;
  uint32_t thread;
  StringId name;
  int32_t step;
  SpanKind kind;
  uint8_t spare;
  uint16_t shape_number;
};

// Where the forward operators of recent autograd nodes ran.
class ForwardOrigins {
 public:
  void remember(int64_t number, Origin origin) {
    Entry& entry = entry_of(number);
    store_relaxed(entry.number, number);
    __atomic_store(&entry.origin, &origin, __ATOMIC_RELAXED);
  }

  std::optional<Origin> recall(int64_t number) {
    Entry& entry = entry_of(number);
    Origin origin;
    __atomic_load(&entry.origin, &origin, __ATOMIC_RELAXED);
    return load_relaxed(entry.number) == number ? std::optional(origin) : std::nullopt;
  }

 private:
  struct alignas(16) Entry {
    Origin origin;
    int64_t number;
  };

  static constexpr size_t kEntries = 1 << 15;
  Entry& entry_of(int64_t number) { return entries_[(number + (number >> 40) * 9973) % kEntries]; }

  Entry entries_[kEntries] = {};
};

// One for each dump. Never destroyed: an operator may end after the recording has stopped.
struct OperatorLog {
  explicit OperatorLog(Recorder& owner)
      : recorder(owner),
        ring(owner.file.ring({"operators", sizeof(OperatorRecord), 1 << 17,
                              "start:tick,end:tick,correlation:i8,stack:stack,module:string,"
                              "thread:u4,name:string,step:i4,kind:u1,spare:u1,shape_number:u2"})),
        shapes(owner) {}

  Recorder& recorder;
  Ring& ring;
  ShapeTable shapes;
  // `backward()` runs an operator for the first gradient, just before the engine's threads begin.
  std::atomic<StackId> latest_stack{0};
  ForwardOrigins origins;
};

struct OpenOperator {
  const RecordFunction* function;
  OperatorLog* log;
  RecordId id;
  FramePosition position;
  Origin origin;
  bool is_engine_scope;
};

// Kept here and not in an ObserverContext, which would cost an allocation for each operator.
struct ThreadOperators {
  static constexpr size_t kDeepest = 64;

  OpenOperator* innermost(const OperatorLog& log) {
    return depth && open[depth - 1].log == &log ? &open[depth - 1] : nullptr;
  }

  size_t depth = 0;
  int mutes = 0;
  OpenOperator open[kDeepest] = {};
};

thread_local ThreadOperators this_threads_operators;
std::atomic<OperatorLog*> current_log{nullptr};
const Library* torch = nullptr;
NodeNumbers node_numbers;
CallbackHandle handles[2] = {};
std::atomic<bool> step_wants_shapes{true};
std::atomic<bool> takes_shapes{true};

bool shapes_are_due(const OperatorLog& log) {
  if (log.recorder.step() > 0) return step_wants_shapes;
  const uint64_t operators = log.ring.head();
  return operators < log.ring.capacity() || operators / kOperatorsInTurn % kShapesEveryTurns == 0;
}

void follow_detail(bool on);

// It takes locks and allocates, so an operator leaves it to the interpreter, as a pending call.
int renew_callbacks(void* = nullptr) {
  const OperatorLog* log = current_log;
  if (log && takes_shapes != shapes_are_due(*log)) {
    takes_shapes = !takes_shapes;
    remove_detail_listener(&follow_detail);
    add_detail_listener(&follow_detail);
  }
  return 0;
}

[[gnu::noinline]] void begin_turn(const OperatorLog& log) {
  if (takes_shapes != shapes_are_due(log) && !interpreter_is_exiting()) {
    Py_AddPendingCall(&renew_callbacks, nullptr);  // if its queue is full, the next turn asks again
  }
}

Origin find_origin(OperatorLog& log, const OpenOperator* parent, FramePosition position,
                   bool in_engine) {
  if (parent && parent->position == position) return parent->origin;
  if (!position.frame) return {in_engine ? log.latest_stack.load(std::memory_order_relaxed) : 0, 0};
  // Python has just called this operator, so torch holds no lock, and we may take the GIL.
  const StringId module = innermost_module(position.frame, !in_engine);
  const StackId stack = current_stack(log.recorder, StackPriority::kSample);
  if (!parent) log.latest_stack.store(stack, std::memory_order_relaxed);
  return {stack, module || !parent ? module : parent->origin.module};
}

void share_with_engine_scope(OpenOperator& scope, Origin origin, int64_t number) {
  scope.origin = origin;
  if (auto* record = scope.log->ring.find<OperatorRecord>(scope.id)) {
    store_relaxed(record->origin.stack, origin.stack);
    store_relaxed(record->origin.module, origin.module);
    store_relaxed(record->correlation, number);
  }
}

template <Scope kScope>
std::unique_ptr<ObserverContext> on_start(const RecordFunction& function) {
  OperatorLog* log = current_log.load(std::memory_order_acquire);
  ThreadOperators& thread = this_threads_operators;
  if (!log || &log->recorder != Recorder::active() || thread.mutes) return nullptr;
  const std::string_view name = torch->name_of(&function);
  const bool is_engine_scope = name.size() >= kEngineScope.size() &&
                               !std::memcmp(name.data(), kEngineScope.data(), kEngineScope.size());
  const bool in_engine = kScope == Scope::kBackward || is_engine_scope;
  const FramePosition position = own_position();
  OpenOperator* parent = thread.innermost(*log);
  Origin origin = find_origin(*log, parent, position, in_engine);

  int64_t number;
  uint16_t shapes = 0;
  if constexpr (kScope == Scope::kBackward) {
    number = node_numbers.of_node(function);
    if (number >= 0) origin = log->origins.recall(number).value_or(origin);
    if (parent && parent->is_engine_scope) share_with_engine_scope(*parent, origin, number);
  } else {
    // Operators that make no node show the next node's number, so the last to show it made it.
    number = node_numbers.of_operator(function);
    if (number >= 0) log->origins.remember(number, origin);
    shapes = log->shapes.intern(node_numbers.arguments_of(function));
  }
  if (thread.depth == ThreadOperators::kDeepest) {
    log->ring.drop();
    return nullptr;
  }
  const StringId name_id = log->recorder.strings.intern(name);
  const SpanKind kind = in_engine ? SpanKind::kBackward : SpanKind::kOperator;
  // Field by field: copying a temporary would wait for the ring's store to leave the processor.
  OpenOperator& open = thread.open[thread.depth++];
  open.function = &function;
  open.log = log;
  open.position = position;
  open.origin = origin;
  open.is_engine_scope = is_engine_scope;
  open.id = log->ring.push(OperatorRecord{now(), 0, number, origin, this_thread(), name_id,
                                          log->recorder.step(), kind, 0, shapes});
  log->ring.prefetch(open.id + 2);
  if (open.id % kOperatorsInTurn == 0) begin_turn(*log);
  return nullptr;
}

void on_end(const RecordFunction& function, ObserverContext*) {
  ThreadOperators& thread = this_threads_operators;
  // It is the innermost, unless Python code opened scopes and closes them out of order.
  for (size_t index = thread.depth; index-- > 0;) {
    const OpenOperator& open = thread.open[index];
    if (open.function != &function) continue;
    if (auto* record = open.log->ring.find<OperatorRecord>(open.id)) {
      store_relaxed(record->end, now());
    }
    for (--thread.depth; index < thread.depth; ++index) thread.open[index] = thread.open[index + 1];
    return;
  }
}

template <Scope kScope>
void set_callback(bool on) {
  CallbackHandle& handle = handles[static_cast<int>(kScope)];
  if (on && !handle) {
    RecordFunctionCallback callback{&on_start<kScope>, &on_end};
    callback.scopes[static_cast<int>(kScope)] = true;
    callback.needs_inputs = kScope == Scope::kOperator && takes_shapes && knows_tensor_fields();
    handle = torch->add_global_callback(callback);
  } else if (!on && handle) {
    torch->remove_callback(std::exchange(handle, 0));
  }
}

void follow_detail(bool on) {
  set_callback<Scope::kOperator>(on);
  set_callback<Scope::kBackward>(on);
}

}  // namespace

void start_operators() {
  static std::map<Recorder*, OperatorLog*>& logs = *new std::map<Recorder*, OperatorLog*>;
  Recorder* recorder = Recorder::active();
  if (!recorder) return;
  stop_operators();
  if (!torch) {
    torch = &library();
    node_numbers = NodeNumbers::find();
  }
  OperatorLog*& log = logs[recorder];
  if (!log) log = new OperatorLog(*recorder);
  current_log = log;
  step_wants_shapes = true;
  takes_shapes = shapes_are_due(*log);
  add_detail_listener(&follow_detail);
}

void stop_operators() {
  remove_detail_listener(&follow_detail);
  follow_detail(false);  // a forked child has the callbacks, but not the listener
  current_log = nullptr;
}

void record_shapes(bool on) {
  step_wants_shapes = on;
  renew_callbacks();
}

uint32_t stack_of_node(int64_t sequence) {
  OperatorLog* log = current_log.load(std::memory_order_acquire);
  const int64_t number = node_numbers.on_this_thread(sequence);
  return log && number >= 0 ? log->origins.recall(number).value_or(Origin{}).stack : 0;
}

void mute_operators_on_this_thread(bool muted) { this_threads_operators.mutes += muted ? 1 : -1; }

}  // namespace rankscope
