#include "values/write_sites.h"

#include <mutex>
#include <unordered_map>

#include "python/stacks.h"

namespace nb = nanobind;

namespace rankscope::values {
namespace {

struct Write {
  uintptr_t storage, start, end;
};

struct Site {
  uint64_t calls = 0;
  std::vector<Write> writes;
};

using Sites = std::unordered_map<uint64_t, Site>;

constexpr size_t kMostWritesOfASite = 1 << 14, kMostSites = 1 << 14;

std::mutex mutex;
Sites& running = *new Sites;
Sites& taken = *new Sites;  // only used with the GIL
std::atomic<uint64_t> backward_nodes{0};

uint64_t key_of(StackId stack, uint32_t op) { return uint64_t{stack} << 32 | op; }

void begin(Recorder& recorder, const Call& call) {
  const bool rebinds = call.op->role == Role::kRebind;
  // Inside an operator that is not in-place, a write only goes to a temporary.
  if (!rebinds && !(call.op->writes && call.outermost->writes)) return;
  const uint64_t key = key_of(current_stack(recorder), call.outermost->number);
  const std::lock_guard lock(mutex);
  if (running.size() >= kMostSites && !running.count(key)) return;
  Site& site = running[key];
  ++site.calls;
  for (const Operand& argument : call.arguments) {
    if ((rebinds || argument.is_written()) && site.writes.size() < kMostWritesOfASite) {
      site.writes.push_back(
          {argument.storage, argument.address, argument.address + argument.span_bytes});
    }
  }
}

void announce(Recorder&, const Operator& op) {
  if (op.role == Role::kBackwardNode) backward_nodes.fetch_add(1, std::memory_order_relaxed);
}

const Check kCheck{&begin, nullptr, nullptr, &announce};

}  // namespace

void start_write_sites() { add_check(kCheck, false); }

void stop_write_sites() {
  remove_check(kCheck);
  const std::lock_guard lock(mutex);
  running.clear();
}

nb::dict take_write_sites() {
  taken.clear();
  {
    const std::lock_guard lock(mutex);
    taken.swap(running);
  }
  nb::dict calls;
  for (const auto& [key, site] : taken) {
    calls[nb::make_tuple(key >> 32, static_cast<uint32_t>(key))] = site.calls;
  }
  return calls;
}

nb::list written_by(StackId stack, uint32_t op) {
  nb::list writes;
  for (const Write& write : taken[key_of(stack, op)].writes) {
    writes.append(nb::make_tuple(write.storage, write.start, write.end));
  }
  return writes;
}

uint64_t backward_nodes_run() { return backward_nodes; }

}  // namespace rankscope::values
