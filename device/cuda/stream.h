// What a kernel's launcher needs, without the libraries' headers.
#pragma once

#include <remat/device/backend.h>

#include <cuda_runtime_api.h>

namespace remat::internal {

cudaStream_t stream_of(Backend& backend);
// Throws if the last launch failed.
void check_launch();

}  // namespace remat::internal
