// Fuzzes the native pickle and Flight Recorder parsers. From the project's root:
//
//   clang++ -std=c++17 -g -O1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
//     -Inative tests/fuzz/pickle_parser.cpp \
//     native/parsers/pickle/{document,machine,flight_dump}.cpp -o build/fuzz_pickle
//   build/fuzz_pickle -max_total_time=600 -timeout=10 CORPUS ../shared/data/flight/*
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
