#include "capture/native_errors.h"

#include <exception>

#include "recorder/notes.h"
#include "text/json.h"

namespace rankscope {
namespace {

constexpr size_t kLongestMessage = 1000;

std::terminate_handler earlier_handler = nullptr;

void note_current_exception(Recorder& recorder) {
  try {
    if (const auto error = std::current_exception()) std::rethrow_exception(error);
  } catch (const std::exception& error) {
    const std::string_view message = std::string_view(error.what()).substr(0, kLongestMessage);
    write_note(recorder, "native_error", R"("message":)" + json_string(message));
  }
}

void on_terminate() {
  try {
    if (Recorder* recorder = Recorder::latest()) note_current_exception(*recorder);
  } catch (...) {  // one of another type, or no memory for the note
  }
  earlier_handler();
}

}  // namespace

void watch_native_errors() {
  if (!earlier_handler) earlier_handler = std::set_terminate(&on_terminate);
}

}  // namespace rankscope
