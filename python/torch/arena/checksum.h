// Tells whether bytes have changed, where remat cannot see the writes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace remat::internal {

class DeviceArena;

// Each call needs the state lock.
class Checksum {
 public:
  // A GPU's kernel loads this much at once.
  static bool can_take(const void* address) { return reinterpret_cast<uintptr_t>(address) % 16 == 0; }

  // Of the bytes as they are after all the main stream's work so far. It does not wait.
  Checksum(DeviceArena& arena, const void* address, size_t bytes);
  Checksum(const Checksum&) = delete;
  Checksum& operator=(const Checksum&) = delete;
  ~Checksum();

  // It waits for the device.
  bool still_holds_for(const void* address);

 private:
  uint64_t value();

  DeviceArena& arena_;
  size_t bytes_;
  uint64_t value_ = 0;
  uint64_t* on_gpu_ = nullptr;
};

// cuda_checksum.cc. The result is a word in the GPU's memory, which must be handed back.
uint64_t* start_cuda_checksum(DeviceArena& arena, const void* address, size_t bytes);
void give_back_cuda_checksum(DeviceArena& arena, uint64_t* word);

}  // namespace remat::internal
