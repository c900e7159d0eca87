// The folder that keeps compiled kernels from run to run, beside the plan cache. No fault of it is an error: the kernel
// is then compiled again.
#pragma once

#include <absl/functional/function_ref.h>

#include <string>

namespace remat::internal {

// `recipe` is all that decides the code. Returns the stored code for it, or else stores and returns compile()'s.
std::string stored_kernel(const std::string& recipe, absl::FunctionRef<std::string()> compile);

}  // namespace remat::internal
