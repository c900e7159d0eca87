// Tells which GPU a program uses first, so that a budget can wait until that is known.
#pragma once

#include <remat/python/torch/ops/kernel.h>

#include <functional>

namespace remat::internal {

// Calls `action` just before the first kernel on any GPU, and again if it throws. An empty one cancels that.
void on_first_gpu_use(std::function<void(c10::Device)> action);
// Call before each kernel, with no lock.
void note_first_gpu_use(const Kernel& kernel);

}  // namespace remat::internal
