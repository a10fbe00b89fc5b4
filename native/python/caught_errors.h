// Notes exceptions that the job catches. One that makes a rank skip a batch shows only much later,
// as a mismatch.
//
// Before 3.12 Python reports exceptions only to a tracer, which slows every line. But each is freed
// when its `except` block ends, and its traceback then leads from there to the line that raised it.
#pragma once

#include <Python.h>

#include <string>
#include <vector>

namespace rankscope {

// These need the GIL. `types` are built-in; their subclasses are freed through them. What is caught
// in files that begin with one of `ignored_folders` is a library's own business.
void watch_caught_errors(const std::vector<PyTypeObject*>& types,
                         const std::vector<std::string>& ignored_folders);
void unwatch_caught_errors();

}  // namespace rankscope
