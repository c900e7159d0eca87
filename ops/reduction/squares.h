#pragma once

#include <remat/runtime/tensor/tensor.h>

namespace remat::internal {

// Of all elements, in one pass and in float32. It records no gradient.
Tensor sum_of_squares(const Tensor& input);

}  // namespace remat::internal
