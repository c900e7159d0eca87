#pragma once

#include <remat/runtime/tensor/tensor.h>

#include <vector>

namespace remat::internal {

// Those that exist and have elements.
inline std::vector<Tensor> present_gradients(const std::vector<Tensor>& parameters) {
  std::vector<Tensor> grads;
  for (const Tensor& parameter : parameters) {
    if (const Tensor grad = parameter.grad(); grad.defined() && grad.numel() > 0) grads.push_back(grad);
  }
  return grads;
}

}  // namespace remat::internal
