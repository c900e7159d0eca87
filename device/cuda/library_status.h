#pragma once

#include <remat/device/cuda/status.h>

#include <cublasLt.h>
#include <cudnn.h>

namespace remat::internal {

// Each throws an Error that names the call and the library's reason.
void check(cudnnStatus_t status, const char* call);
void check(cublasStatus_t status, const char* call);

}  // namespace remat::internal
