#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "module.h"
#include "parsers/pickle/document.h"
#include "parsers/pickle/flight_dump.h"

namespace nb = nanobind;

namespace rankscope::pickle {
namespace {

std::string_view view(const nb::bytes& data) { return {data.c_str(), data.size()}; }

void check(const nb::bytes& data) {
  const std::string_view bytes = view(data);
  nb::gil_scoped_release unlocked;
  Document document;
  document.parse(bytes);
  document.check_shape();
}

FlightDump parse_flight_dump(const nb::bytes& data) {
  const std::string_view bytes = view(data);
  nb::gil_scoped_release unlocked;
  // Kept for the thread's next dump: faulting in fresh pages costs as much as parsing.
  thread_local Document document;
  document.parse(bytes);
  return read_flight_dump(document);
}

// Not `str`: a damaged dump's text need not be UTF-8.
nb::bytes to_bytes(const std::string& record) { return nb::bytes(record.data(), record.size()); }

template <std::vector<std::string> FlightDump::* kRecords>
nb::list records(const FlightDump& dump) {
  nb::list list;
  for (const std::string& record : dump.*kRecords) list.append(to_bytes(record));
  return list;
}

nb::bytes entries(const FlightDump& dump) {
  return nb::bytes(dump.entries.data(), dump.entries.size() * sizeof(FlightEntry));
}

void bind(nb::module_& module) {
  const nb::exception<Refused> refused(module, "Refused", PyExc_ValueError);
  const nb::exception<NamesCode> names_code(module, "NamesCode", refused);
  module.def("check", &check);
  module.def("parse_flight_dump", &parse_flight_dump);
  nb::class_<FlightDump>(module, "FlightDump")
      .def_prop_ro("entries", &entries)
      .def_prop_ro("groups", &records<&FlightDump::groups>)
      .def_prop_ro("signatures", &records<&FlightDump::signatures>)
      .def_prop_ro("stacks", &records<&FlightDump::stacks>)
      .def_prop_ro("threads", &records<&FlightDump::threads>)
      .def_prop_ro("configs", &records<&FlightDump::configs>)
      .def_prop_ro("versions", [](const FlightDump& dump) { return to_bytes(dump.versions); })
      .def_ro("statuses", &FlightDump::statuses)
      .def_ro("has_statuses", &FlightDump::has_statuses)
      .def_ro("longest_timeout_ms", &FlightDump::longest_timeout_ms);
}

const Submodule kRegistered("pickles", &bind);

}  // namespace
}  // namespace rankscope::pickle
