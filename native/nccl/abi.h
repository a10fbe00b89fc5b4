// Our own declarations of version 4 of NCCL's profiler interface, which NCCL loads from 2.27 on.
#pragma once

#include <cstddef>
#include <cstdint>

namespace rankscope::nccl {

using Result = int;
inline constexpr Result kSuccess = 0;

inline constexpr uint8_t kGroupEvent = 1 << 0;
inline constexpr uint8_t kCollectiveEvent = 1 << 1;
inline constexpr uint8_t kMessageEvent = 1 << 2;
inline constexpr uint8_t kChannelEvent = 1 << 6;
inline constexpr int kChannelStopped = 22;

struct Event {
  struct Collective {
    uint64_t seq;
    const char* function;
    const void* input;
    void* output;
    size_t count;
    int root;
    const char* dtype;
    uint8_t channels;
  };

  // Its count of channels is left out: from 2.28 on, NCCL does not fill it in for this version.
  struct Message {
    const char* function;
    void* buffer;
    const char* dtype;
    size_t count;
    int peer;
  };

  uint8_t type;
  void* parent;
  int rank;
  union {
    Collective collective;
    Message message;
  };
};

struct Profiler {
  const char* name;
  Result (*init)(void** context, int* event_mask, const char* name, uint64_t hash, int nodes,
                 int ranks, int rank, void* logger);
  Result (*start_event)(void* context, void** handle, Event* event);
  Result (*stop_event)(void* handle);
  Result (*record_state)(void* handle, int state, void* arguments);
  Result (*finalize)(void* context);
};

}  // namespace rankscope::nccl

extern "C" [[gnu::visibility("default")]] const rankscope::nccl::Profiler ncclProfiler_v4;
