// Tensor cores want many channels, and a network's first convolution has few. Folding moves the kernel's columns, and
// the rows of one stride, into the channels. The same fold of the input and of the weight leaves a convolution with a
// kernel one column wide, and no stride or padding, that gives the same result.
#pragma once

#include <remat/ops/convolution/convolution.h>

namespace remat::internal {

bool gains_from_folding(const Convolution& conv);
// Both take a channels-last tensor, and record its gradient.
Tensor fold_input(const Convolution& conv, const Tensor& input);
Tensor fold_weight(const Convolution& conv, const Tensor& weight);

}  // namespace remat::internal
