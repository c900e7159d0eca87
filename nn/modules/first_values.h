// What the built-in layers' weights start as, made where a BuildGuard wants them.
#pragma once

#include <remat/nn/modules/build_guard.h>
#include <remat/ops/functions.h>

#include <cmath>

namespace remat::internal {

// Values are drawn in float32 whatever the dtype is to be, so that the model is the one that to(dtype) would give.
template <class Draw>
Tensor first_values(const Dims& sizes, const Draw& draw) {
  const nn::BuildOptions& options = build_options();
  return options.initialize ? draw(TensorOptions{.device = options.device})
                            : zeros(sizes, {.dtype = options.dtype, .device = options.device});
}

// How PyTorch starts the weights and biases of linear layers and convolutions.
inline Tensor uniform_for_fan_in(const Dims& sizes, int64_t fan_in) {
  const double bound = fan_in == 0 ? 0 : 1 / std::sqrt(static_cast<double>(fan_in));
  return first_values(sizes, [&](const TensorOptions& place) { return zeros(sizes, place).uniform_(-bound, bound); });
}

inline Tensor standard_normal(const Dims& sizes) {
  return first_values(sizes, [&](const TensorOptions& place) { return randn(sizes, place); });
}

}  // namespace remat::internal
