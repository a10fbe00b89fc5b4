#include "cupti/abi.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace rankscope::cupti {
namespace {

// Never closed: unloading CUPTI has crashed processes that used CUDA graphs.
void* loaded(const char* name) { return dlopen(name, RTLD_LAZY | RTLD_NOLOAD); }

template <class Function>
bool find(void* handle, Function& function, const char* name) {
  return (function = reinterpret_cast<Function>(dlsym(handle, name)));
}

template <class Function>
void require(void* handle, Function& function, const char* name) {
  if (!find(handle, function, name)) throw std::runtime_error(std::string("CUPTI lacks ") + name);
}

void check_version(const Library& library) {
  uint32_t version = 0;
  if (const Result error = library.get_version(&version)) {
    throw std::runtime_error("CUPTI does not work with this driver (error " +
                             std::to_string(error) + ")");
  }
  // CUDA 12 counts its releases from 18, and CUDA 13 writes 13.0.1 as 130001.
  if ((version < 18 || version > 99) && version / 10000 != 13) {
    throw std::runtime_error("CUPTI's version " + std::to_string(version) +
                             " belongs to neither CUDA 12 nor CUDA 13");
  }
}

}  // namespace

Library find_library() {
  // Without a driver, some versions crash in the first call.
  if (!loaded("libcuda.so.1")) throw std::runtime_error("NVIDIA's driver is not loaded");
  void* handle = loaded("libcupti.so.13");
  if (!handle) handle = loaded("libcupti.so.12");
  if (!handle) throw std::runtime_error("torch has not loaded the CUPTI of CUDA 12 or CUDA 13");
  Library library{};
  require(handle, library.get_version, "cuptiGetVersion");
  check_version(library);
  require(handle, library.get_timestamp, "cuptiGetTimestamp");
  require(handle, library.get_function_name, "cuptiGetCallbackName");
  require(handle, library.subscribe, "cuptiSubscribe");
  require(handle, library.unsubscribe, "cuptiUnsubscribe");
  require(handle, library.get_thread_id_type, "cuptiGetThreadIdType");
  require(handle, library.set_thread_id_type, "cuptiSetThreadIdType");
  require(handle, library.register_callbacks, "cuptiActivityRegisterCallbacks");
  require(handle, library.enable, "cuptiActivityEnable");
  require(handle, library.disable, "cuptiActivityDisable");
  require(handle, library.flush_all, "cuptiActivityFlushAll");
  require(handle, library.next_record, "cuptiActivityGetNextRecord");
  require(handle, library.take_dropped_count, "cuptiActivityGetNumDroppedRecords");
  find(handle, library.enable_driver_call, "cuptiActivityEnableDriverApi");
  find(handle, library.enable_runtime_call, "cuptiActivityEnableRuntimeApi");
  return library;
}

}  // namespace rankscope::cupti
