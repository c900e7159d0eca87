#pragma once

#include <remat/device/cuda/owned.h>

#include <array>
#include <cstddef>

namespace remat::internal {

// A ring of pinned host memory. Uploads pass through it, so that they wait for the GPU only when it is full.
class Staging {
 public:
  void upload(std::byte* to, const std::byte* host, size_t bytes, cudaStream_t stream);

 private:
  static constexpr size_t kSlotBytes = size_t{8} << 20U;

  struct Slot {
    PinnedMemory memory;
    Event drained;
    size_t used = 0;
  };

  std::array<Slot, 8> slots_;
  size_t current_ = 0;
};

}  // namespace remat::internal
