#include <remat/device/cuda/plain_allocation.h>

#include <remat/allocator/arena.h>
#include <remat/base/bytes.h>
#include <remat/base/check.h>

namespace remat::internal {

void PlainAllocation::commit(size_t offset, size_t bytes) {
  if (!must_move_to_reach(offset + bytes)) return;
  const size_t wanted = align_up(std::max(capacity_, offset + bytes), kPageBytes);
  void* address = nullptr;
  const cudaError_t status = cudaMalloc(&address, wanted);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();  // otherwise the next launch would report it again
    throw OutOfMemory(concat("GPU ", device_index_, " has no virtual memory management, so this arena takes its ",
                             format_bytes(wanted), " at once, and that much is not free; set a budget on each device ",
                             "of the card before making tensors there"),
                      wanted, bytes_, 0);
  }
  check(status, "cudaMalloc");
  decltype(memory_) larger(address);
  if (memory_) {
    check(cudaMemcpy(address, base(), bytes_, cudaMemcpyDeviceToDevice), "moving the arena");
    check(cudaStreamSynchronize(nullptr), "moving the arena");
  }
  memory_ = std::move(larger);
  bytes_ = wanted;
}

void PlainAllocation::decommit(size_t offset, size_t bytes) {
  if (offset > 0 || bytes < bytes_) return;
  memory_ = nullptr;
  bytes_ = 0;
}

}  // namespace remat::internal
