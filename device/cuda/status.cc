#include <remat/device/cuda/status.h>

#include <remat/base/check.h>

#include <array>

namespace remat::internal {

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // otherwise the next launch would report it again
  const bool is_for_another_card =
      status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion;
  fail("CUDA: ", call, " failed: ", cudaGetErrorString(status), " (", cudaGetErrorName(status), ")",
       is_for_another_card ? "; rebuild with this GPU in CMAKE_CUDA_ARCHITECTURES" : "");
}

void check(cudnnStatus_t status, const char* call) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  std::array<char, 512> detail{};
  cudnnGetLastErrorString(detail.data(), detail.size());
  fail("cuDNN: ", call, " failed: ", cudnnGetErrorString(status), " ", detail.data());
}

void check(cublasStatus_t status, const char* call) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLASLt: ", call, " failed: ", cublasLtGetStatusString(status));
}

}  // namespace remat::internal
