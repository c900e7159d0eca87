#pragma once

#include <remat/runtime/op.h>

namespace remat::internal {

// Draws a mask. The op applies that same mask to any dense, aligned tensor of one layout.
OpPtr draw_dropout(double p);

}  // namespace remat::internal
