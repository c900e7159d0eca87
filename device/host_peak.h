#pragma once

#include <remat/device/hardware.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <thread>

namespace remat::internal {

// The process's resident memory while this exists.
// The kernel keeps only the peak of the process's whole life, so a lower one has to be sampled.
class HostPeak {
 public:
  struct Bytes {
    uint64_t before, after, peak;
  };

  Bytes finish() {
    sampler_ = {};
    const ProcessMemory now = process_memory();
    const uint64_t record = now.peak_bytes > start_.peak_bytes ? now.peak_bytes : 0;
    return {start_.resident_bytes, now.resident_bytes, std::max({sampled_, now.resident_bytes, record})};
  }

 private:
  void sample(const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any stopped;
    while (!stopped.wait_for(lock, stop, std::chrono::milliseconds(10), [&] { return stop.stop_requested(); })) {
      sampled_ = std::max(sampled_, process_memory().resident_bytes);
    }
  }

  ProcessMemory start_ = process_memory();
  uint64_t sampled_ = start_.resident_bytes;
  std::jthread sampler_{[this](const std::stop_token& stop) { sample(stop); }};
};

}  // namespace remat::internal
