#pragma once

#include <remat/device/backend.h>

#include <cuda_runtime_api.h>

namespace remat::internal {

// memmove on the device. Both addresses and the size are multiples of 16.
void move_overlapping(std::byte* to, const std::byte* from, size_t bytes, int multiprocessors, cudaStream_t stream);

// The ranges do not overlap, and are whole words of 16 bytes.
void enqueue_copy(Backend& backend, std::byte* to, const std::byte* from, size_t bytes);
void check_guard_bytes(const std::byte* at, uint8_t value, size_t bytes, FaultReport* report, cudaStream_t stream);

}  // namespace remat::internal
