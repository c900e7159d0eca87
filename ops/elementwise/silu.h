#pragma once

#include <remat/ops/kernel/numeric.h>

namespace remat::internal {

REMAT_KERNEL float sigmoid_of(float x) { return 1 / (1 + expf(-x)); }
REMAT_KERNEL float silu_of(float x) { return x * sigmoid_of(x); }
REMAT_KERNEL float silu_gradient(float grad, float x) {
  const float s = sigmoid_of(x);
  return grad * s * (1 + x * (1 - s));
}

}  // namespace remat::internal
