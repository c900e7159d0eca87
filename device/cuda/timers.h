// Times work on a stream with pairs of events, which are read only once they have finished.
//
// If the GPU was idle and waiting for the host, a timing would include that wait. It is then dropped, and the next ones
// begin with a short stall on the GPU, which lets the host get ahead.
#pragma once

#include <remat/device/backend.h>
#include <remat/device/cuda/owned.h>

#include <deque>
#include <vector>

namespace remat::internal {

class CudaTimers {
 public:
  // Queues some tens of microseconds of work on the stream.
  using Stall = void (*)(cudaStream_t);
  explicit CudaTimers(Stall stall) : stall_(stall) {}

  // As Backend's.
  void start(cudaStream_t stream);
  void stop(cudaStream_t stream, uint64_t tag);
  std::optional<Timing> finished();

 private:
  struct Timer {
    Event start = make_event(cudaEventDefault);
    Event stop = make_event(cudaEventDefault);
    uint64_t tag = 0;
  };

  Stall stall_;
  std::vector<Timer> idle_;  // the last one is the running one
  std::deque<Timer> stopped_;
  int head_starts_left_ = 0;
};

}  // namespace remat::internal
