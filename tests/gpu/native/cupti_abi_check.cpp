// Compiles only if native/cupti/abi.h agrees with NVIDIA's headers.
#include <cupti.h>

#include <type_traits>

#include "cupti/abi.h"
#include "cupti_records.h"

using namespace rankscope::cupti;

#define SAME_FIELD(Ours, ours, Theirs, theirs)                      \
  static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs) && \
                sizeof(Ours::ours) == sizeof(Theirs::theirs) && sizeof(Ours) <= sizeof(Theirs))
#define SAME_TIMES(Ours, Theirs)          \
  SAME_FIELD(Ours, kind, Theirs, kind);   \
  SAME_FIELD(Ours, start, Theirs, start); \
  SAME_FIELD(Ours, end, Theirs, end);     \
  SAME_FIELD(Ours, correlation, Theirs, correlationId)
#define SAME_WORK(Ours, Theirs)               \
  SAME_TIMES(Ours, Theirs);                   \
  SAME_FIELD(Ours, device, Theirs, deviceId); \
  SAME_FIELD(Ours, stream, Theirs, streamId); \
  SAME_FIELD(Ours, graph, Theirs, graphId)
#define SAME_COPY(Ours, Theirs)                     \
  SAME_WORK(Ours, Theirs);                          \
  SAME_FIELD(Ours, bytes, Theirs, bytes);           \
  SAME_FIELD(Ours, direction, Theirs, copyKind);    \
  SAME_FIELD(Ours, source_memory, Theirs, srcKind); \
  SAME_FIELD(Ours, target_memory, Theirs, dstKind)
#define SAME_VALUE(ours, theirs) static_assert(static_cast<long>(ours) == static_cast<long>(theirs))

SAME_WORK(KernelRecord, RealKernel);
SAME_FIELD(KernelRecord, name, RealKernel, name);
SAME_COPY(TransferRecord, RealCopy);
SAME_COPY(PeerCopyRecord, RealPeerCopy);
SAME_WORK(TransferRecord, RealMemset);
SAME_FIELD(TransferRecord, bytes, RealMemset, bytes);
SAME_TIMES(CallRecord, RealCall);
SAME_FIELD(CallRecord, function, RealCall, cbid);
SAME_FIELD(CallRecord, thread, RealCall, threadId);
SAME_FIELD(CallRecord, result, RealCall, returnValue);
SAME_TIMES(SyncRecord, RealSync);
SAME_FIELD(SyncRecord, type, RealSync, type);
SAME_FIELD(SyncRecord, stream, RealSync, streamId);

SAME_VALUE(kSuccess, CUPTI_SUCCESS);
SAME_VALUE(kAnotherSubscriber, CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED);
SAME_VALUE(kForcedFlush, CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
SAME_VALUE(kSystemThreadIds, CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM);
SAME_VALUE(Domain::kDriver, CUPTI_CB_DOMAIN_DRIVER_API);
SAME_VALUE(Domain::kRuntime, CUPTI_CB_DOMAIN_RUNTIME_API);
SAME_VALUE(Kind::kCopy, CUPTI_ACTIVITY_KIND_MEMCPY);
SAME_VALUE(Kind::kMemset, CUPTI_ACTIVITY_KIND_MEMSET);
SAME_VALUE(Kind::kDriverCall, CUPTI_ACTIVITY_KIND_DRIVER);
SAME_VALUE(Kind::kRuntimeCall, CUPTI_ACTIVITY_KIND_RUNTIME);
SAME_VALUE(Kind::kKernel, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
SAME_VALUE(Kind::kPeerCopy, CUPTI_ACTIVITY_KIND_MEMCPY2);
SAME_VALUE(Kind::kSync, CUPTI_ACTIVITY_KIND_SYNCHRONIZATION);

// Two types travel alike in a call if they have one size, and both or neither are pointers.
template <class Ours, class Theirs>
constexpr bool passed_alike() {
  if constexpr (std::is_void_v<Ours> || std::is_void_v<Theirs>) {
    return std::is_same_v<Ours, Theirs>;
  } else {
    return sizeof(Ours) == sizeof(Theirs) && std::is_pointer_v<Ours> == std::is_pointer_v<Theirs>;
  }
}

template <class Result, class... Ours, class TheirResult, class... Theirs>
constexpr bool called_alike(Result (*)(Ours...), TheirResult (*)(Theirs...)) {
  return passed_alike<Result, TheirResult>() && (passed_alike<Ours, Theirs>() && ...);
}

#define SAME_CALL(ours, theirs) static_assert(called_alike(decltype(Library::ours){}, &theirs))

SAME_CALL(get_version, cuptiGetVersion);
SAME_CALL(get_timestamp, cuptiGetTimestamp);
SAME_CALL(get_function_name, cuptiGetCallbackName);
SAME_CALL(subscribe, cuptiSubscribe);
SAME_CALL(unsubscribe, cuptiUnsubscribe);
SAME_CALL(get_thread_id_type, cuptiGetThreadIdType);
SAME_CALL(set_thread_id_type, cuptiSetThreadIdType);
SAME_CALL(register_callbacks, cuptiActivityRegisterCallbacks);
SAME_CALL(enable, cuptiActivityEnable);
SAME_CALL(disable, cuptiActivityDisable);
SAME_CALL(flush_all, cuptiActivityFlushAll);
SAME_CALL(next_record, cuptiActivityGetNextRecord);
SAME_CALL(take_dropped_count, cuptiActivityGetNumDroppedRecords);
SAME_CALL(enable_driver_call, cuptiActivityEnableDriverApi);
SAME_CALL(enable_runtime_call, cuptiActivityEnableRuntimeApi);
static_assert(called_alike(BufferRequest{}, CUpti_BuffersCallbackRequestFunc{}));
static_assert(called_alike(BufferReturn{}, CUpti_BuffersCallbackCompleteFunc{}));
static_assert(called_alike(Subscriber{}, CUpti_CallbackFunc{}));
