// Writes a hash of what each operator reads and writes. hashes/records.py describes the rows.
#pragma once

#include "values/tap.h"

namespace rankscope::values {

// All of these need the GIL.
//
// `measure(tensors, first ticket)` has tensors on a device hashed, and gives the hashes to
// `deliver_hashes` later. `generators()` returns hashes of the host's and the device's generator.
void start_hash_log(nanobind::handle measure, nanobind::handle generators);
void deliver_hashes(const std::vector<uint64_t>& tickets, const std::vector<uint32_t>& hashes);

// Between these, the operators of the calling thread and of autograd's threads are hashed.
void begin_hashed_step(int32_t step);
void end_hashed_step();

// An event that is no operator, such as a collective. What it will write is not hashed.
void hash_landmark(uint8_t kind, StringId name, uint32_t key, const std::vector<uintptr_t>& read,
                   const std::vector<uintptr_t>& written);

}  // namespace rankscope::values
