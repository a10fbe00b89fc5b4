// Calls a profiler plugin as NCCL does: tasks on the issuing thread, channels on the proxy's.
#pragma once

#include <cstring>

#include "nccl/abi.h"

// Offsets in ncclProfilerEventDescr_v4_t, from NCCL's profiler_v4.h. No wheel has that header.
static_assert(offsetof(rankscope::nccl::Event, parent) == 8);
static_assert(offsetof(rankscope::nccl::Event, collective.channels) == 80);
static_assert(offsetof(rankscope::nccl::Event, message.function) == 24);
static_assert(offsetof(rankscope::nccl::Event, message.peer) == 56);

class NcclStandin {
 public:
  explicit NcclStandin(const rankscope::nccl::Profiler& plugin) : plugin_(plugin) {
    plugin.init(&context_, &mask, "", 1, 1, 2, 0, nullptr);
  }

  void* collective(int channels) {
    rankscope::nccl::Event event = uninitialised(2);
    event.collective.function = "AllReduce";
    event.collective.channels = channels;
    return task(event);
  }

  void* message(const char* function, int peer) {
    rankscope::nccl::Event event = uninitialised(4);
    event.message.function = function;
    event.message.peer = peer;
    return task(event);
  }

  void* start_channel(void* task) {
    rankscope::nccl::Event event = uninitialised(64);
    event.parent = task;
    void* handle;
    plugin_.start_event(context_, &handle, &event);
    return handle;
  }

  void stop_channel(void* handle) {
    if (!handle) return;
    plugin_.record_state(handle, 22, nullptr);
    plugin_.stop_event(handle);
  }

  void destroy() { plugin_.finalize(context_); }

  static inline int mask = 0;
  static inline bool is_capturing = false;
  static inline int host_callbacks = 0;  // in captured graphs

 private:
  static rankscope::nccl::Event uninitialised(uint8_t type) {
    rankscope::nccl::Event event;
    std::memset(&event, 0xab, sizeof event);
    event.type = type;
    return event;
  }

  void* task(rankscope::nccl::Event& event) {
    const int wanted = __atomic_load_n(&mask, __ATOMIC_RELAXED);
    if (is_capturing) {
      host_callbacks += (wanted & 64) != 0;
      return nullptr;
    }
    void *handle = nullptr, *group = nullptr;
    rankscope::nccl::Event group_event = uninitialised(1);
    if (wanted) plugin_.start_event(context_, &group, &group_event);
    // As in 2.27. Later versions report the task either way.
    if (group && wanted & event.type) plugin_.start_event(context_, &handle, &event);
    if (handle) plugin_.stop_event(handle);
    if (group) plugin_.stop_event(group);
    return handle;
  }

  const rankscope::nccl::Profiler& plugin_;
  void* context_ = nullptr;
};
