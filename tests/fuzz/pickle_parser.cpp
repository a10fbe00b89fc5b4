// Fuzzes the native pickle and Flight Recorder parsers.

#include "parsers/pickle/flight_dump.h"

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  using namespace rankscope::pickle;
  Document document;
  try {
    document.parse({data, size});
    try {
      document.check_shape();
    } catch (const Refused&) {
      // The dump reader does not rely on this check, so it must survive what fails it.
    }
    read_flight_dump(document);
  } catch (const Refused&) {
  }
  return 0;
}
