#include <remat/device/cuda/library_status.h>

#include <remat/base/check.h>

#include <array>

namespace remat::internal {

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
