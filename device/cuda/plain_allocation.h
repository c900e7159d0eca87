#pragma once

#include <remat/device/cuda/arena_memory.h>
#include <remat/device/cuda/owned.h>

#include <algorithm>

namespace remat::internal {

// For a card without virtual memory management: one cudaMalloc of the arena's whole capacity, made on first use. It
// grows only by moving to a larger one, and goes back only as a whole.
class PlainAllocation final : public ArenaMemory {
 public:
  explicit PlainAllocation(int device_index) : device_index_(device_index) {}

  std::byte* base() const override { return static_cast<std::byte*>(memory_.get()); }
  size_t committed_bytes() const override { return bytes_; }
  // The old allocation and the new one exist together.
  size_t obtainable_bytes(size_t free_bytes) const override { return std::max(free_bytes, bytes_); }
  void set_capacity(size_t bytes) override { capacity_ = bytes; }

  bool must_move_to_reach(size_t end) const override { return end > bytes_; }
  void commit(size_t offset, size_t bytes) override;
  void decommit(size_t offset, size_t bytes) override;

 private:
  int device_index_;
  size_t capacity_ = 0;
  Owned<void*, cudaFree> memory_;
  size_t bytes_ = 0;
};

}  // namespace remat::internal
