#include <remat/device/cuda/status.h>

#include <remat/device/check.h>

#include <array>

namespace remat::internal {

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // otherwise the next launch would report it again
  fail("CUDA: ", call, " failed: ", cudaGetErrorString(status), " (", cudaGetErrorName(status), ")");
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
