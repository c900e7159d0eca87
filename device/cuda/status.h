#pragma once

#include <cuda_runtime_api.h>

namespace remat::internal {

// Throws an Error that names the call and CUDA's reason.
void check(cudaError_t status, const char* call);

}  // namespace remat::internal
