#include <remat/device/cuda/stopwatch.h>

#include <remat/device/cuda/owned.h>

namespace remat::internal {
namespace {

constexpr long long kHeadStartCyclesPerLaunch = 100'000;

__global__ void stall_kernel(long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {
  }
}

}  // namespace

void stall_for_launches(cudaStream_t stream, int launches) {
  stall_kernel<<<1, 1, 0, stream>>>(launches * kHeadStartCyclesPerLaunch);
}

double time_launches_ns(cudaStream_t stream, int runs, absl::FunctionRef<void()> launch) {
  const Event start = make_event(cudaEventDefault);
  const Event stop = make_event(cudaEventDefault);
  stall_for_launches(stream, runs);
  check(cudaEventRecord(start.get(), stream), "cudaEventRecord");
  for (int run = 0; run < runs; ++run) launch();
  check(cudaEventRecord(stop.get(), stream), "cudaEventRecord");
  check(cudaEventSynchronize(stop.get()), "timing a kernel");
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()), "cudaEventElapsedTime");
  return milliseconds * 1e6 / runs;
}

}  // namespace remat::internal
