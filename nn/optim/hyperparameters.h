#pragma once

#include <remat/base/check.h>

#include <cmath>
#include <limits>

namespace remat::internal {

// Kernels compute in float32, where a larger number is infinite.
inline void require_finite(const char* owner, const char* name, double value) {
  require(std::abs(value) <= std::numeric_limits<float>::max(), owner, ": ", name, " must be finite in float32, got ",
          value);
}

inline double finite_and_not_negative(const char* owner, const char* name, double value) {
  require_finite(owner, name, value);
  require(value >= 0, owner, ": ", name, " cannot be negative, got ", value);
  return value;
}

}  // namespace remat::internal
