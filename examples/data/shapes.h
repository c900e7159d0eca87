#pragma once

#include "common.h"

namespace examples {

// Drawn pictures to segment: discs (class 1) and boxes (class 2) of any colour on a noisy ground (class 0).
inline constexpr int64_t kShapeClasses = 3;
SampleSource drawn_shapes(int64_t count, int64_t side, uint64_t seed);

}  // namespace examples
