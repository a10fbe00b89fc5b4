// Our own declarations of the little of CUPTI that we use, the same for CUDA 12 and 13.
// tests/gpu/native/cupti_abi_check.cpp asserts them against NVIDIA's headers.
//
// Records grow at their end from version to version. Each struct here is only a record's start.
#pragma once

#include <cstddef>
#include <cstdint>

namespace rankscope::cupti {

using Result = int;
inline constexpr Result kSuccess = 0;
inline constexpr Result kAnotherSubscriber = 39;

inline constexpr uint32_t kForcedFlush = 1;
inline constexpr int kSystemThreadIds = 1;

enum class Domain : int { kDriver = 1, kRuntime = 2 };

// Kind 3 also traces kernels, but makes them run one at a time. It must never be enabled.
enum class Kind : uint32_t {
  kCopy = 1,
  kMemset = 2,
  kDriverCall = 4,
  kRuntimeCall = 5,
  kKernel = 10,
  kPeerCopy = 22,
  kSync = 38,
};

struct Record {
  Kind kind;
};

struct KernelRecord {
  Kind kind;
  char unused_1[12];
  uint64_t start, end;
  char unused_2[8];
  uint32_t device, context, stream;
  char unused_3[40];
  uint32_t correlation;
  char unused_4[8];
  const char* name;
  char unused_5[44];
  uint32_t graph;
};

// Copies and memsets. A memset has its value where a copy has its three kinds.
struct TransferRecord {
  Kind kind;
  uint8_t direction, source_memory, target_memory, flags;
  uint64_t bytes, start, end;
  uint32_t device, context, stream, correlation;
  char unused[24];
  uint32_t graph;
};

struct PeerCopyRecord {
  Kind kind;
  uint8_t direction, source_memory, target_memory, flags;
  uint64_t bytes, start, end;
  uint32_t device, context, stream;
  char unused_1[16];
  uint32_t correlation;
  char unused_2[16];
  uint32_t graph;
};

struct CallRecord {
  Kind kind;
  uint32_t function;
  uint64_t start, end;
  uint32_t process, thread, correlation, result;
};

struct SyncRecord {
  Kind kind;
  uint32_t type;
  uint64_t start, end;
  uint32_t correlation, context, stream;
};

using BufferRequest = void (*)(uint8_t** buffer, size_t* bytes, size_t* most_records);
using BufferReturn = void (*)(void* context, uint32_t stream, uint8_t* buffer, size_t bytes,
                              size_t valid_bytes);
using Subscriber = void (*)(void* own_data, int domain, uint32_t function, const void* data);

struct Library {
  Result (*get_version)(uint32_t*);
  Result (*get_timestamp)(uint64_t*);
  Result (*get_function_name)(Domain, uint32_t, const char**);
  Result (*subscribe)(void** handle, Subscriber, void* own_data);
  Result (*unsubscribe)(void* handle);
  Result (*get_thread_id_type)(int*);
  Result (*set_thread_id_type)(int);
  Result (*register_callbacks)(BufferRequest, BufferReturn);
  Result (*enable)(Kind);
  Result (*disable)(Kind);
  Result (*flush_all)(uint32_t flags);
  Result (*next_record)(uint8_t* buffer, size_t valid_bytes, Record**);
  Result (*take_dropped_count)(void* context, uint32_t stream, size_t*);
  // Null in early releases of CUDA 12.
  Result (*enable_driver_call)(uint32_t, uint8_t);
  Result (*enable_runtime_call)(uint32_t, uint8_t);
};

// Finds the copy that torch has loaded: a second one would collide with it. Throws
// std::runtime_error with the reason why there is none to use.
Library find_library();

}  // namespace rankscope::cupti
