#include <remat/device/cuda/timers.h>

#include <algorithm>

namespace remat::internal {
namespace {

// What a pair of events adds to the work between them.
constexpr double kTimerNs = 2600;
constexpr double kShortestKernelNs = 1000;
constexpr int kHeadStarts = 64;

}  // namespace

void CudaTimers::start(cudaStream_t stream) {
  if (idle_.empty()) idle_.emplace_back();
  if (head_starts_left_ > 0) stall_(stream);
  check(cudaEventRecord(idle_.back().start.get(), stream), "cudaEventRecord");
}

void CudaTimers::stop(cudaStream_t stream, uint64_t tag) {
  Timer& timer = idle_.back();
  check(cudaEventRecord(timer.stop.get(), stream), "cudaEventRecord");
  // If the timer is running already, the GPU may have waited for the host since. After a head start, no later timing
  // would be better.
  if (head_starts_left_ > 0) {
    --head_starts_left_;
  } else if (cudaEventQuery(timer.start.get()) == cudaSuccess) {
    head_starts_left_ = kHeadStarts;
    return;
  }
  timer.tag = tag;
  stopped_.push_back(std::move(timer));
  idle_.pop_back();
}

std::optional<Timing> CudaTimers::finished() {
  if (stopped_.empty()) return std::nullopt;
  Timer& timer = stopped_.front();
  const cudaError_t status = cudaEventQuery(timer.stop.get());
  if (status == cudaErrorNotReady) return std::nullopt;
  check(status, "cudaEventQuery");
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, timer.start.get(), timer.stop.get()), "cudaEventElapsedTime");
  const Timing timing{timer.tag, std::max(milliseconds * 1e6 - kTimerNs, kShortestKernelNs)};
  idle_.push_back(std::move(timer));
  stopped_.pop_front();
  return timing;
}

}  // namespace remat::internal
