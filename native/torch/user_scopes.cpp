#include "torch/user_scopes.h"

#include "operators/span_marks.h"
#include "python/stacks.h"
#include "text/prefix.h"
#include "torch/pooled_context.h"

namespace rankscope {
namespace {

using namespace torch_abi;

CallbackHandle callback_handle = 0;

// torch copies a thread's debug info to the worker that carries out its collective.
struct Ticket : DebugInfoBase, std::enable_shared_from_this<Ticket> {
  Ticket(CollectiveLog& log, RecordId id, bool on_device)
      : log(log), id(id), issuer(this_thread()), on_device(on_device) {}

  CollectiveLog& log;
  const RecordId id;
  const uint32_t issuer;
  const bool on_device;
  std::atomic<int> parts_running{0};  // gloo makes one reduce_scatter of several all_reduces
};

struct OpenScope : PooledContext<OpenScope> {
  Recorder* recorder = nullptr;
  RecordId span = 0;
  std::shared_ptr<Ticket> ticket;
};

SpanKind kind_of(std::string_view name) {
  if (starts_with(name, "Optimizer.")) return SpanKind::kOptimizer;
  return starts_with(name, "enumerate(DataLoader)") ? SpanKind::kDataLoader : SpanKind::kUser;
}

std::unique_ptr<ObserverContext> on_start(const RecordFunction& function) {
  Recorder* recorder = Recorder::active();
  if (!recorder) return nullptr;
  const Library& torch = library();
  auto* ticket = static_cast<Ticket*>(torch.get_debug_info(torch.our_debug_info));
  // On an accelerator, a scope on the calling thread only covers the enqueueing.
  if (ticket && ticket->on_device && ticket->issuer == this_thread()) return nullptr;
  std::unique_ptr<OpenScope> scope(new OpenScope);
  if (!scope) {
    recorder->spans.drop();
  } else if (ticket) {
    scope->ticket = ticket->shared_from_this();
    ++ticket->parts_running;
    ticket->log.mark(ticket->id, CollectiveState::kStarted);
  } else {
    const std::string_view name = torch.name_of(&function);
    scope->recorder = recorder;
    scope->span = recorder->begin_span(kind_of(name), recorder->strings.intern(name),
                                       current_stack(*recorder));
    if (kind_of(name) == SpanKind::kUser) mark_span_begin(*recorder, scope->span);
  }
  return scope;
}

void on_end(const RecordFunction&, ObserverContext* context) {
  const auto* scope = static_cast<OpenScope*>(context);
  if (!scope) return;
  if (scope->recorder) {
    mark_span_end(scope->span);
    scope->recorder->end_span(scope->span);
  } else if (--scope->ticket->parts_running == 0) {
    scope->ticket->log.mark(scope->ticket->id, CollectiveState::kDone);
  }
}

}  // namespace

void start_user_scopes() {
  if (callback_handle) return;
  RecordFunctionCallback callback{&on_start, &on_end};
  callback.scopes[static_cast<int>(Scope::kUser)] = true;
  callback_handle = library().add_global_callback(callback);
}

void stop_user_scopes() {
  if (callback_handle) library().remove_callback(callback_handle);
  callback_handle = 0;
}

HandOver HandOver::begin(CollectiveLog& log, RecordId id, uint16_t flags) {
  if (callback_handle) {
    const bool on_device = flags & CollectiveRecord::kOnDevice;
    library().push_debug_info(library().our_debug_info,
                              std::make_shared<Ticket>(log, id, on_device));
  }
  return {&log, id, callback_handle != 0};
}

void HandOver::end(bool raised) const {
  if (raised) log->withdraw(id);
  try {
    if (pushed) library().pop_debug_info(library().our_debug_info);
  } catch (const std::exception&) {  // only if a backend left an entry of its own on top of ours
  }
}

}  // namespace rankscope
