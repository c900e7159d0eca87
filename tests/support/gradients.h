#pragma once

#include <functional>

#include "support/testing.h"

namespace remat::testing {

// The result and the inputs' gradients.
inline Tensors with_gradients(const Tensors& inputs, const std::function<Tensor(const Tensors&)>& function) {
  Tensors leaves;
  for (const Tensor& input : inputs) leaves.push_back(input.detach().requires_grad_());
  const Tensor result = function(leaves);
  result.backward(result.detach().sigmoid());
  Tensors all{result.detach()};
  for (const Tensor& leaf : leaves) all.push_back(leaf.grad());
  return all;
}

}  // namespace remat::testing
