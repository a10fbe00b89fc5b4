#include "module.h"
#include "parsers/pickle/document.h"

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

void bind(nb::module_& module) {
  const nb::exception<Refused> refused(module, "Refused", PyExc_ValueError);
  const nb::exception<NamesCode> names_code(module, "NamesCode", refused);
  module.def("check", &check);
}

const Submodule kRegistered("pickles", &bind);

}  // namespace
}  // namespace rankscope::pickle
