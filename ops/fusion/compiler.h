#pragma once

#include <string>

namespace remat::internal {

// Code for a card of that compute capability, as in 90, from the kernel store or else from NVRTC. It needs no GPU.
std::string compile_kernel(const std::string& source, int capability);

}  // namespace remat::internal
