#include "values/access_check.h"

#include <algorithm>

#include "values/key_set.h"

namespace nb = nanobind;

namespace rankscope::values {
namespace {

Callback report;
std::atomic<bool> watches_devices{false};
KeySet& watched = *new KeySet;

template <class Wanted>
void tell(const Call& call, Wanted is_wanted) {
  const auto any = [&](const auto& operands) {
    return std::any_of(operands.begin(), operands.end(), is_wanted);
  };
  if (!any(call.arguments) && !any(call.results)) return;
  with_python([&] {
    nb::list accesses;
    for (const auto* operands : {&call.arguments, &call.results}) {
      for (const Operand& operand : *operands) {
        if (is_wanted(operand)) {
          accesses.append(nb::make_tuple(told_extent(operand), operand.is_written()));
        }
      }
    }
    report.get()(call.op->number, call.outermost->number, accesses);
  });
}

void begin(Recorder&, const Call& call) {
  const Role role = call.op->role;
  if (role == Role::kWait) {
    tell(call, [](const Operand&) { return true; });
  } else if (role == Role::kCompute || role == Role::kReadByHost) {
    tell(call, [](const Operand& operand) {
      return operand.on_host && watched.contains(operand.storage);
    });
  }
}

// At the end, when the results have their memory.
void end(Recorder&, const Call& call) {
  const Role role = call.op->role;
  // Of the operators that read for the host, those with a result only return their argument.
  const bool launches =
      role == Role::kCompute || (role == Role::kReadByHost && call.results.empty());
  if (launches && watches_devices) {
    tell(call, [](const Operand& operand) { return !operand.on_host; });
  }
}

const Check kCheck{&begin, &end, nullptr, nullptr};

}  // namespace

void start_access_check(nb::handle report_to, bool on_devices) {
  report.set(report_to);
  watches_devices = on_devices;
  add_check(kCheck, on_devices);
}

void stop_access_check() {
  remove_check(kCheck);
  watched.clear();
}

void watch_storage(uintptr_t storage, bool is_watched) { watched.set(storage, is_watched); }

nb::tuple told_extent(const Operand& operand) {
  nb::list axes;
  for (size_t axis = 0; axis < operand.axis_count; ++axis) {
    axes.append(nb::make_tuple(operand.axes[axis].count, operand.axes[axis].stride_bytes));
  }
  return nb::make_tuple(operand.storage, operand.base, operand.storage_bytes, operand.address,
                        operand.address + operand.span_bytes, operand.run_bytes, nb::tuple(axes),
                        operand.on_host ? nb::none() : nb::cast(int{operand.device}));
}

}  // namespace rankscope::values
