#pragma once

#include <remat/runtime/trace/replay.h>

#include <mutex>

namespace remat {

struct Forecast::State {
  std::shared_ptr<const internal::Trace> trace;
  ReplayOptions options;
  size_t peak_bytes = 0;
  std::once_flag searched;
  size_t smallest_budget = 0;

  ReplayOptions within(size_t budget) const {
    ReplayOptions limited = options;
    limited.budget = budget;
    return limited;
  }
};

}  // namespace remat
