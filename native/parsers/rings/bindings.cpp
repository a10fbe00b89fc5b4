#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <deque>
#include <stdexcept>

#include "module.h"
#include "parsers/rings/collective.h"
#include "parsers/rings/conversion.h"
#include "parsers/rings/kinds.h"
#include "parsers/rings/time_in_calls.h"
#include "parsers/rings/timeline.h"

namespace nb = nanobind;

namespace rankscope::rings {
namespace {

using ArrayPairs = std::vector<std::pair<nb::object, nb::object>>;

// Holds arrays of one length in place, so that they can be used without the GIL.
class Columns {
 public:
  static constexpr size_t kAnyWidth = 0;

  Columns() = default;
  Columns(const Columns&) = delete;
  ~Columns() {
    for (Py_buffer& view : views_) PyBuffer_Release(&view);
  }

  Column source(nb::handle array, size_t width) { return hold(array, width, PyBUF_STRIDED_RO); }
  Column target(nb::handle array, size_t width) { return hold(array, width, PyBUF_STRIDED); }

  Column integers(nb::handle array) {
    const Column column = source(array, kAnyWidth);
    const size_t width = column.value_bytes;
    if (width != 1 && width != 2 && width != 4 && width != 8) {
      throw std::invalid_argument("an array holds no integers");
    }
    return column;
  }

  std::vector<ColumnPair> pairs(const ArrayPairs& arrays, size_t width) {
    std::vector<ColumnPair> columns;
    for (const auto& [from, to] : arrays) {
      const Column first = source(from, width);
      columns.emplace_back(first, target(to, first.value_bytes));
    }
    return columns;
  }

  size_t rows() const { return rows_; }

 private:
  Column hold(nb::handle array, size_t width, int flags) {
    Py_buffer& view = views_.emplace_back();
    if (PyObject_GetBuffer(array.ptr(), &view, flags) != 0) throw nb::python_error();
    const auto value_bytes = static_cast<size_t>(view.itemsize);
    if (view.ndim != 1 || (width != kAnyWidth && value_bytes != width)) {
      throw std::invalid_argument("an array has the wrong type");
    }
    if (views_.size() == 1) rows_ = view.shape[0];
    if (static_cast<size_t>(view.shape[0]) != rows_) {
      throw std::invalid_argument("the arrays differ in length");
    }
    return {static_cast<char*>(view.buf), rows_, view.strides[0], value_bytes};
  }

  std::deque<Py_buffer> views_;
  size_t rows_ = 0;
};

auto convert_arrays(const ArrayPairs& copies, const ArrayPairs& ticks, const TickClock& clock,
                    const ArrayPairs& ids) {
  Columns held;
  const auto copied = held.pairs(copies, Columns::kAnyWidth);
  const auto timed = held.pairs(ticks, sizeof(int64_t));
  const auto numbered = held.pairs(ids, sizeof(uint32_t));
  nb::gil_scoped_release released;
  return convert(held.rows(), copied, timed, clock, numbered);
}

void look_up_arrays(const std::vector<nb::object>& arrays,
                    const std::vector<std::vector<int32_t>>& lists) {
  Columns held;
  std::vector<Column> columns;
  for (const nb::object& array : arrays) columns.push_back(held.target(array, sizeof(int32_t)));
  nb::gil_scoped_release released;
  look_up(held.rows(), columns, lists);
}

nb::bytes kinds_of_array(nb::handle collectives, nb::handle kinds, nb::handle seqs,
                         nb::handle steps) {
  Columns held;
  const Column calls = held.source(collectives, sizeof(Collective));
  const Column kind = held.target(kinds, sizeof(uint32_t));
  const Column seq = held.target(seqs, sizeof(int64_t)), step = held.target(steps, sizeof(int64_t));
  std::vector<Kind> facts;
  {
    nb::gil_scoped_release released;
    facts = sort_into_kinds(calls, kind, seq, step);
  }
  return nb::bytes(facts.data(), facts.size() * sizeof(Kind));
}

auto codes_in_array(nb::handle collectives) {
  return codes_in(Columns().source(collectives, sizeof(Collective)));
}

void split_arrays(nb::handle kinds, nb::handle seqs, const std::vector<int32_t>& part_of_kind,
                  const std::vector<int64_t>& first_seqs, const ArrayPairs& parts) {
  Columns by_row;
  std::deque<Columns> by_part;
  std::vector<Column> indexes_of_parts, seqs_of_parts;
  for (const auto& [part_indexes, part_seqs] : parts) {
    Columns& held = by_part.emplace_back();
    indexes_of_parts.push_back(held.target(part_indexes, sizeof(int32_t)));
    seqs_of_parts.push_back(held.target(part_seqs, sizeof(int64_t)));
  }
  split(by_row.integers(kinds), by_row.integers(seqs), part_of_kind, first_seqs, indexes_of_parts,
        seqs_of_parts);
}

bool agree_arrays(nb::handle agreed, nb::handle indexes, nb::handle kinds,
                  const std::vector<int32_t>& value_of_kind) {
  Columns by_position, by_row;
  return agree(by_position.target(agreed, sizeof(int32_t)), by_position.integers(indexes),
               by_row.integers(kinds), value_of_kind);
}

size_t time_in_calls_of_array(nb::handle collectives, nb::handle starts, nb::handle ends,
                              nb::handle open, nb::handle still, nb::handle summed) {
  Columns by_call, by_step;
  const Column calls = by_call.source(collectives, sizeof(Collective));
  const Column start = by_step.source(starts, 8), end = by_step.source(ends, 8);
  const Column open_time = by_step.target(open, 8), still_time = by_step.target(still, 8);
  const Column summed_time = by_step.target(summed, 8);
  nb::gil_scoped_release released;
  return time_in_calls(calls, start, end, open_time, still_time, summed_time);
}

auto timeline_of_arrays(nb::handle collectives, nb::handle lead, nb::handle error,
                        nb::handle starts, nb::handle ends, const std::array<nb::object, 5>& events,
                        const std::array<nb::object, 3>& waits) {
  Columns by_call, by_step, by_event;
  const CallColumns calls{by_call.source(collectives, sizeof(Collective)), by_call.source(lead, 8),
                          by_call.source(error, 8)};
  const WaitColumns wait{by_call.target(waits[0], 8), by_call.target(waits[1], 8),
                         by_call.target(waits[2], 8)};
  const Column start = by_step.source(starts, 8), end = by_step.source(ends, 8);
  const auto event = [&](size_t index) { return by_event.target(events[index], 8); };
  const EventColumns chain{event(0), event(1), event(2), event(3), event(4)};
  if (by_event.rows() <= by_call.rows() + by_step.rows()) {
    throw std::invalid_argument("there is too little room for the events");
  }
  nb::gil_scoped_release released;
  return make_timeline(calls, start, end, chain, wait);
}

void bind(nb::module_& module) {
  nb::class_<TickClock>(module, "TickClock")
      .def(nb::init<uint64_t, int64_t, std::vector<double>, std::vector<double>>())
      .def_rw("origin", &TickClock::origin)
      .def("time", &TickClock::time);
  module.def("convert", &convert_arrays);
  module.def("look_up", &look_up_arrays);
  module.def("sort_into_kinds", &kinds_of_array);
  module.def("codes_in", &codes_in_array);
  module.def("split", &split_arrays);
  module.def("agree", &agree_arrays);
  module.def("timeline", &timeline_of_arrays);
  module.def("time_in_calls", &time_in_calls_of_array);
}

const Submodule kRegistered("rings", &bind);

}  // namespace
}  // namespace rankscope::rings
