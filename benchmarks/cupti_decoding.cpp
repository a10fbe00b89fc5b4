// Times the shipped decoder on one buffer of launches and kernels, beside the least that any
// recorder must do. NVIDIA's library walks the buffer. bench_cupti.py builds and reads this.
#include <dlfcn.h>

#include <cstdio>
#include <random>

#include "cupti/activity_log.h"
#include "cupti_records.h"

using namespace rankscope;

namespace {

constexpr int kDistinctKernels = 100;
constexpr int kNameLength = 200;  // torch's templates make them long
alignas(8) uint8_t buffer[1 << 20], copied[1 << 20];
size_t launches = 0, used = 0;

void fill_buffer() {
  static std::vector<std::string> names;
  for (int number = 0; number < kDistinctKernels; ++number) {
    names.push_back(std::to_string(number) + std::string(kNameLength, 'k'));
  }
  std::minstd_rand random;
  for (; used + sizeof(RealCall) + sizeof(RealKernel) <= sizeof buffer; ++launches) {
    auto* call = new (buffer + used) RealCall{CUPTI_ACTIVITY_KIND_RUNTIME};
    call->cbid = CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000;
    auto* kernel = new (call + 1) RealKernel{CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL};
    kernel->name = names[random() % names.size()].c_str();
    kernel->start = kernel->end = 1 + launches;
    used += sizeof(RealCall) + sizeof(RealKernel);
  }
}

template <size_t kRecordBytes, size_t kRingWords>
size_t copy_and_write(Ring& ring, size_t at) {
  std::memcpy(copied + at, buffer + at, kRecordBytes);
  ring.write_words(ring.claim(1), copied + at, kRingWords);
  return at + kRecordBytes;
}

template <class Work>
double ns_per_record(Work work) {
  const int64_t began = read_clock_ns(CLOCK_MONOTONIC);
  work();
  return (read_clock_ns(CLOCK_MONOTONIC) - began) / (2.0 * launches);
}

}  // namespace

int main(int, char** arguments) {
  void* real = dlopen(REAL_CUPTI, RTLD_NOW);
  cupti::Library library{};
  library.next_record = decltype(library.next_record)(dlsym(real, "cuptiActivityGetNextRecord"));
  library.get_function_name =
      decltype(library.get_function_name)(dlsym(real, "cuptiGetCallbackName"));
  Recorder& recorder = Recorder::create(arguments[1], kDefaultDumpBytes);
  cupti::ActivityLog log(recorder, library);
  Ring& calls = recorder.file.ring({"bare_calls", 32, 1 << 16, ""});
  Ring& kernels = recorder.file.ring({"bare_kernels", 40, 1 << 16, ""});
  fill_buffer();
  constexpr int kWarmUp = 20, kRounds = 200;  // the first lap of each ring faults its pages in
  for (int round = -kWarmUp; round < kRounds; ++round) {
    const double ours = ns_per_record([&] { log.decode(buffer, used); });
    const double bare = ns_per_record([&] {
      for (size_t at = 0; at < used;) {
        at = copy_and_write<sizeof(RealKernel), 5>(kernels,
                                                   copy_and_write<sizeof(RealCall), 4>(calls, at));
      }
    });
    if (round >= 0) std::printf("%f %f\n", ours, bare);
  }
  return log.records_written() == 2 * launches * (kWarmUp + kRounds) ? 0 : 1;
}
