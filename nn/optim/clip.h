// Gradient clipping. Parameters with no gradient are skipped.
#pragma once

#include <remat/runtime/tensor/tensor.h>

namespace remat::nn::utils {

// Only reading it as a number waits for the device.
struct TotalNorm {
  Tensor tensor;
  operator double() const { return tensor.item<double>(); }
};

// Scales all gradients so that their norm together is at most `max_norm`, and returns what it was. `norm_type` may be
// infinite.
TotalNorm clip_grad_norm_(const std::vector<Tensor>& parameters, double max_norm, double norm_type = 2);
void clip_grad_value_(const std::vector<Tensor>& parameters, double clip_value);

}  // namespace remat::nn::utils
