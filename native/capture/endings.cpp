#include "capture/endings.h"

#include <dirent.h>
#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>

#include "python/frame_walk.h"
#include "python/stacks.h"

namespace rankscope {
namespace {

struct Watched {
  int signal;
  bool is_fault;
  bool installed;
  struct sigaction earlier;
};

// Not SIGPROF or SIGVTALRM: some profilers will not start where these already have a handler.
Watched watched[] = {
    {SIGSEGV, true, false, {}},  {SIGBUS, true, false, {}},   {SIGFPE, true, false, {}},
    {SIGILL, true, false, {}},   {SIGABRT, true, false, {}},  {SIGTERM, false, false, {}},
    {SIGHUP, false, false, {}},  {SIGQUIT, false, false, {}}, {SIGUSR1, false, false, {}},
    {SIGUSR2, false, false, {}}, {SIGXCPU, false, false, {}}, {SIGXFSZ, false, false, {}},
    {SIGINT, false, false, {}},  {SIGALRM, false, false, {}}, {SIGPIPE, false, false, {}},
    {SIGTRAP, false, false, {}}, {SIGSYS, false, false, {}},  {SIGPWR, false, false, {}},
    {SIGIO, false, false, {}}};

// Static, because the handler may run on a small alternate stack. One thread at a time uses them.
std::atomic_flag buffers_in_use = ATOMIC_FLAG_INIT;
RawStack raw_stack;
NameBuffer names;

void record_signal(Recorder& recorder, int signal, const siginfo_t& info) {
  if (buffers_in_use.test_and_set()) return;
  Header& header = recorder.header();
  store_relaxed(header.signal, signal);
  store_relaxed(header.signal_sender, info.si_code <= 0 ? info.si_pid : 0);
  store_relaxed(header.signal_thread, syscall(SYS_gettid));
  store_release(header.signalled_at, now());
  // The fault may have come from a corrupt interpreter, so even our own frames are read guarded.
  const auto thread = reinterpret_cast<uintptr_t>(PyGILState_GetThisThreadState());
  if (thread && read_stack<GuardedMemory>(thread, raw_stack)) {
    store_relaxed(header.signal_stack, intern_stack<GuardedMemory>(
                                           recorder, raw_stack, StackPriority::kEvidence, names));
  }
  buffers_in_use.clear();
}

void on_signal(int signal, siginfo_t* info, void* context);

bool is_ours(const struct sigaction& action) {
  return action.sa_flags & SA_SIGINFO && action.sa_sigaction == &on_signal;
}

void on_signal(int signal, siginfo_t* info, void* context) {
  const int earlier_errno = errno;
  if (signal == SIGBUS && info && Recorder::recover_from_fault(info->si_addr)) {
    errno = earlier_errno;
    return;
  }
  Watched* entry = watched;
  while (entry->signal != signal) ++entry;
  struct sigaction current;
  sigaction(signal, nullptr, &current);
  // A later handler that calls its predecessor would have called nothing in our place.
  if (!entry->is_fault && !is_ours(current)) return;
  if (Recorder* recorder = Recorder::latest(); recorder && info) {
    record_signal(*recorder, signal, *info);
  }
  if (entry->earlier.sa_flags & SA_SIGINFO) {
    entry->earlier.sa_sigaction(signal, info, context);
  } else if (entry->earlier.sa_handler != SIG_DFL) {
    entry->earlier.sa_handler(signal);
  } else {
    sigaction(signal, &entry->earlier, nullptr);
    raise(signal);  // delivered as we return, so a core dump shows the original fault
  }
  errno = earlier_errno;
}

// Without one, a stack overflow kills the process before any handler runs.
void provide_alternate_stack() {
  stack_t current;
  if (sigaltstack(nullptr, &current) != 0 || !(current.ss_flags & SS_DISABLE)) return;
  constexpr size_t kBytes = 256 << 10;
  const stack_t ours{std::malloc(kBytes), 0, kBytes};
  if (ours.ss_sp) sigaltstack(&ours, nullptr);
}

// Any other thread either runs the handler soon, or has blocked the signal or waits for it.
bool is_stuck_in_kernel(const char* thread, int signal) {
  char line[320];
  std::snprintf(line, sizeof line, "/proc/self/task/%s/status", thread);
  FILE* status = std::fopen(line, "re");
  if (!status) return false;
  char state = 0;
  unsigned long long blocked = ~0ULL;
  while (std::fgets(line, sizeof line, status)) {
    std::sscanf(line, "State: %c", &state);
    std::sscanf(line, "SigBlk: %llx", &blocked);
  }
  std::fclose(status);
  return state == 'D' && !(blocked >> (signal - 1) & 1);
}

bool is_held_up(int signal) {
  DIR* threads = opendir("/proc/self/task");
  if (!threads) return false;
  const dirent* thread;
  while ((thread = readdir(threads)) &&
         (thread->d_name[0] == '.' || !is_stuck_in_kernel(thread->d_name, signal))) {
  }
  const bool found = thread;
  closedir(threads);
  return found;
}

}  // namespace

void take_stuck_signals() {
  sigset_t pending;
  if (sigpending(&pending) != 0) return;
  for (const Watched& entry : watched) {
    if (entry.is_fault || !sigismember(&pending, entry.signal)) continue;
    struct sigaction current;
    if (sigaction(entry.signal, nullptr, &current) != 0 || !is_ours(current)) continue;
    if (!is_held_up(entry.signal)) continue;
    sigset_t stuck;
    sigemptyset(&stuck);
    sigaddset(&stuck, entry.signal);
    pthread_sigmask(SIG_UNBLOCK, &stuck, nullptr);
    pthread_sigmask(SIG_BLOCK, &stuck, nullptr);
  }
}

void watch_endings() {
  // A forked child has no dump to write to, and no heartbeat that would take a stuck signal.
  static const int restores_in_child = pthread_atfork(nullptr, nullptr, &unwatch_signals);
  (void)restores_in_child;
#ifdef __GLIBC__
  static const int registered =
      on_exit([](int status, void*) { note_exit(status & 255); }, nullptr);
  (void)registered;
#endif
  if (kFrameLayout.known) GuardedMemory::prepare();
  provide_alternate_stack();
  for (Watched& entry : watched) {
    struct sigaction current;
    if (sigaction(entry.signal, nullptr, &current) != 0) continue;
    if (entry.installed && current.sa_handler != SIG_DFL) continue;
    // A request to stop is only fatal if nobody handles it, and never for a container's process 1.
    const bool fatal = current.sa_handler == SIG_DFL && getpid() != 1;
    if (entry.is_fault ? current.sa_handler == SIG_IGN : !fatal) continue;
    struct sigaction ours{};
    ours.sa_sigaction = &on_signal;
    ours.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;
    entry.earlier = current;
    entry.installed = sigaction(entry.signal, &ours, nullptr) == 0;
  }
}

void unwatch_signals() {
  for (Watched& entry : watched) {
    if (entry.signal == SIGBUS) continue;  // the dump stays mapped, and frees are still noted in it
    struct sigaction current;
    // Under a later handler ours stays `installed`: installing it again would make the chain a
    // loop.
    if (!entry.installed || sigaction(entry.signal, nullptr, &current) != 0) continue;
    if (is_ours(current)) sigaction(entry.signal, &entry.earlier, nullptr);
    entry.installed = !is_ours(current) && current.sa_handler != SIG_DFL;
  }
}

void note_exit(int code) {
  if (Recorder* recorder = Recorder::latest()) {
    Header& header = recorder->header();
    if (code >= 0) store_relaxed(header.exit_code, code);
    if (!load_relaxed(header.exited_at)) store_release(header.exited_at, now());
    recorder->add_anchor();
  }
}

void note_exit_request() {
  // Once it is exiting, a further request is only the machinery that carries the first out.
  if (Recorder* recorder = Recorder::active(); recorder && !recorder->header().exited_at) {
    store_relaxed(recorder->header().exit_stack, current_stack(*recorder));
  }
}

}  // namespace rankscope
