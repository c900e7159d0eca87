#pragma once

#include <remat/runtime/tensor/modes.h>

namespace remat::internal {

// Takes the generator's next counter for one op. If an exception ends the op the counter is handed back, so that a
// retry draws the same numbers.
class RandomDraw {
 public:
  RandomDraw();
  RandomDraw(const RandomDraw&) = delete;
  RandomDraw& operator=(const RandomDraw&) = delete;
  ~RandomDraw();

  RngState state() const { return state_; }

 private:
  RngState state_;
  int exceptions_in_flight_;
};

}  // namespace remat::internal
