#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "module.h"
#include "parsers/kineto/trace_parser.h"

namespace rankscope::kineto {
namespace {

namespace nb = nanobind;

nb::bytes as_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

template <Texts TraceRows::* kTexts>
nb::list list_texts(const TraceParser& parser) {
  nb::list texts;
  for (const auto& text : (parser.rows.*kTexts).all()) texts.append(as_bytes(text));
  return texts;
}

template <typename Key>
nb::dict with_bytes(const std::map<Key, std::string>& texts) {
  nb::dict result;
  for (const auto& [key, text] : texts) result[nb::cast(key)] = as_bytes(text);
  return result;
}

template <auto kRows>
nb::bytes take_last(TraceParser& parser, size_t most) {
  auto& rows = parser.rows.*kRows;
  const size_t count = std::min(most, rows.size());
  nb::bytes taken(rows.end() - count, count * sizeof(*rows.end()));
  rows.drop_last(count);
  return taken;
}

void bind(nb::module_& module) {
  nb::class_<Damage>(module, "Damage")
      .def_ro("repaired_events", &Damage::repaired_events)
      .def_ro("skipped_events", &Damage::skipped_events)
      .def_ro("skipped_metadata", &Damage::skipped_metadata)
      .def_ro("first_offset", &Damage::first_offset)
      .def_ro("cut_short", &Damage::cut_short)
      .def_ro("trailing_text", &Damage::trailing_text);
  nb::class_<TraceParser>(module, "TraceParser")
      .def(nb::init<const std::vector<std::string>&, std::vector<std::string>>())
      .def("feed",
           [](TraceParser& parser, const nb::bytes& piece) {
             const std::string_view text(piece.c_str(), piece.size());
             nb::gil_scoped_release unlocked;
             parser.feed(text);
           })
      .def("finish", &TraceParser::finish, nb::call_guard<nb::gil_scoped_release>())
      .def_ro("damage", &TraceParser::damage)
      .def_ro("has_events", &TraceParser::has_events)
      .def("metadata", [](const TraceParser& parser) { return with_bytes(parser.metadata); })
      .def("thread_names",
           [](const TraceParser& parser) { return with_bytes(parser.rows.thread_names); })
      .def("labels", &list_texts<&TraceRows::labels>)
      .def("threads", &list_texts<&TraceRows::threads>)
      .def("arguments", &list_texts<&TraceRows::arguments>)
      .def("host_rows_of_label",
           [](const TraceParser& parser) { return parser.rows.host_rows_of_label; })
      .def("contexts",
           [](const TraceParser& parser) {
             const auto& contexts = parser.rows.contexts;
             return nb::bytes(contexts.data(), contexts.size() * sizeof(ContextRow));
           })
      .def("take_host_rows", &take_last<&TraceRows::host>)
      .def("take_device_rows", &take_last<&TraceRows::device>)
      .def("take_memory_rows", &take_last<&TraceRows::memory>);
}

const Submodule kRegistered("kineto", &bind);

}  // namespace
}  // namespace rankscope::kineto
