// A libtorch_cuda for the CPU build of torch. Its counters are the real ones of gloo.
#include <dlfcn.h>

#include <cstdlib>
#include <string>

#include "nccl_standin.h"

namespace c10d {

std::string dump_nccl_trace_json(bool with_collectives, bool only_active) {
  // The recorder is off, as it is by default from torch 2.7.1 to 2.10.
  if (getenv("STANDIN_RECORDER_OFF")) return R"({"pg_config":{},"pg_status":{},"version":"2.9"})";
  void* torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  void* of_gloo = dlsym(torch, "_ZN4c10d18dump_fr_trace_jsonB5cxx11Ebb");
  return reinterpret_cast<std::string (*)(bool, bool)>(of_gloo)(with_collectives, only_active);
}

}  // namespace c10d

extern "C" void set_capturing(bool on) { NcclStandin::is_capturing = on; }
extern "C" int host_callbacks() { return NcclStandin::host_callbacks; }

extern "C" void start_collective(bool finishes) {
  void* library = dlopen(getenv("NCCL_PROFILER_PLUGIN"), RTLD_NOW | RTLD_LOCAL);
  static NcclStandin nccl(
      *static_cast<rankscope::nccl::Profiler*>(dlsym(library, "ncclProfiler_v4")));
  void* channel = nccl.start_channel(nccl.collective(1));
  if (finishes) nccl.stop_channel(channel);
}
