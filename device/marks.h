// NVTX ranges, for Nsight.
#pragma once

#include <string>

namespace remat::internal {

bool marks_are_on();
void turn_marks(bool on);

// A range on this thread, for as long as it exists.
class Mark {
 public:
  Mark(const std::string& text, bool is_recomputation);
  Mark(const Mark&) = delete;
  Mark& operator=(const Mark&) = delete;
  ~Mark();  // NOLINT(performance-trivially-destructible)
};

void push_nvtx_range(const std::string& text, bool is_recomputation);
void pop_nvtx_range();

}  // namespace remat::internal
