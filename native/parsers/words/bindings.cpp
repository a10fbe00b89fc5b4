#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "module.h"
#include "parsers/words/word_finder.h"

namespace nb = nanobind;

namespace rankscope {
namespace {

template <typename Visit>
void search(const WordFinder& finder, const nb::str& text, size_t from, Visit visit) {
  const size_t size = PyUnicode_GetLength(text.ptr());
  const void* data = PyUnicode_DATA(text.ptr());
  switch (PyUnicode_KIND(text.ptr())) {
    case PyUnicode_1BYTE_KIND:
      return finder.search(static_cast<const Py_UCS1*>(data), from, size, visit);
    case PyUnicode_2BYTE_KIND:
      return finder.search(static_cast<const Py_UCS2*>(data), from, size, visit);
    default:
      return finder.search(static_cast<const Py_UCS4*>(data), from, size, visit);
  }
}

size_t first_from(const WordFinder& finder, const nb::str& text, size_t from) {
  size_t first = PyUnicode_GetLength(text.ptr());
  search(finder, text, from, [&](size_t position, size_t) {
    first = position;
    return false;
  });
  return first;
}

std::vector<size_t> present(const WordFinder& finder, const nb::str& text) {
  std::vector<size_t> indexes;
  search(finder, text, 0, [&](size_t, size_t index) {
    if (std::find(indexes.begin(), indexes.end(), index) == indexes.end()) indexes.push_back(index);
    return true;
  });
  std::sort(indexes.begin(), indexes.end());
  return indexes;
}

void bind(nb::module_& module) {
  nb::class_<WordFinder>(module, "WordFinder")
      .def(nb::init<std::vector<std::string>>())
      .def("first_from", &first_from)
      .def("present", &present);
}

const Submodule kRegistered("words", &bind);

}  // namespace
}  // namespace rankscope
