#pragma once

#include <remat/device/cuda/status.h>
#include <remat/device/cuda/stream.h>

namespace remat::internal {

inline void launch_now(const KernelShape& shape, void* argument, cudaStream_t stream) {
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = shape.blocks,
                                  .blockDim = shape.threads,
                                  .dynamicSmemBytes = shape.shared_bytes,
                                  .stream = stream,
                                  .attrs = &early,
                                  .numAttrs = shape.starts_early ? 1U : 0U};
  check(cudaLaunchKernelExC(&config, shape.function, &argument), "launching a kernel");
}

}  // namespace remat::internal
