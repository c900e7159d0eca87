// What a kernel's launcher needs, without the libraries' headers.
#pragma once

#include <remat/device/backend.h>

#include <cuda_runtime_api.h>

#include <span>

namespace remat::internal {

// A kernel with one argument.
struct KernelShape {
  const void* function = nullptr;
  dim3 blocks;
  dim3 threads;
  unsigned shared_bytes = 0;
  // It touches no memory before cudaGridDependencySynchronize(), so it may start while the kernel before it ends.
  bool starts_early = false;
};

// The launch may be held back, to go with the next ones. The argument is copied.
void enqueue_kernel(Backend& backend, const KernelShape& shape, std::span<const std::byte> argument);

// For launching directly. All that was held back is on the stream by then.
cudaStream_t stream_of(Backend& backend);

}  // namespace remat::internal
