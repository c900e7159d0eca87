#include <remat/device/cuda/status.h>

#include <remat/base/check.h>

namespace remat::internal {

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // otherwise the next launch would report it again
  const bool is_for_another_card =
      status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion;
  fail("CUDA: ", call, " failed: ", cudaGetErrorString(status), " (", cudaGetErrorName(status), ")",
       is_for_another_card ? "; rebuild with this GPU in CMAKE_CUDA_ARCHITECTURES" : "");
}

}  // namespace remat::internal
