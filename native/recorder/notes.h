#pragma once

#include "recorder/recorder.h"

namespace rankscope {

// Writes a note as `Session.record` does. `fields` are the members of a JSON object.
inline void write_note(Recorder& recorder, const std::string& kind, const std::string& fields) {
  push_text(recorder.notes, R"({"kind":")" + kind + R"(","tick":)" + std::to_string(now()) +
                                R"(,"step":)" + std::to_string(recorder.step()) + "," + fields +
                                "}");
}

}  // namespace rankscope
