#pragma once

#include <remat/runtime/tensor/op.h>

namespace remat::internal {

// Draws a mask. The op applies that same mask to any dense, aligned tensor of one layout, and may do so in place.
// A dropped element becomes 0 whatever it was.
OpPtr draw_dropout(double p);

}  // namespace remat::internal
