#pragma once

#include <remat/ops/functions.h>

#include <cmath>

namespace remat::internal {

// How PyTorch starts the weights and biases of linear layers and convolutions.
inline Tensor uniform_for_fan_in(const Dims& sizes, int64_t fan_in) {
  const double bound = fan_in == 0 ? 0 : 1 / std::sqrt(static_cast<double>(fan_in));
  return zeros(sizes).uniform_(-bound, bound);
}

}  // namespace remat::internal
