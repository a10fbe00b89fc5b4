// Fuzzes the native trace parser: no crash, and the same rows however the input is divided.

#include <cstdint>
#include <cstdlib>
#include <string>

#include "parsers/kineto/trace_parser.h"

namespace {

using rankscope::kineto::TraceParser;

template <typename Rows>
void append_rows(Rows& rows, std::string& out) {
  out.append(reinterpret_cast<const char*>(rows.begin()),
             reinterpret_cast<const char*>(rows.end()));
}

std::string parsed(std::string_view text, size_t piece) {
  TraceParser parser({"kernel", "gpu_memcpy"}, {"baseTimeNanoseconds", "distributedInfo"});
  for (size_t at = 0; at < text.size(); at += piece) parser.feed(text.substr(at, piece));
  parser.finish();
  std::string result = std::to_string(parser.damage.skipped_events) + " " +
                       std::to_string(parser.damage.repaired_events) + " " +
                       std::to_string(parser.damage.cut_short);
  append_rows(parser.rows.host, result);
  append_rows(parser.rows.device, result);
  append_rows(parser.rows.memory, result);
  for (const auto& label : parser.rows.labels.all()) result += label;
  for (const auto& [key, value] : parser.metadata) result += key + value;
  return result;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  if (parsed(text, size + 1) != parsed(text, size % 37 + 1)) std::abort();
  return 0;
}
