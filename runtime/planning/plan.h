#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace remat::internal {

// What to drop and recompute before each stage of a step, and where each block goes. It is advice: the engine still
// checks every placement and rebuilds any input that is missing, so a plan that does not fit costs time, never bits.
struct Plan {
  struct Run {
    std::vector<uint32_t> drops;  // values to drop first
    uint32_t first_output = 0;    // the op is the producer of this value and of those that follow it
    uint32_t output_count = 0;
    std::vector<size_t> offsets;  // for each output, then the workspace; see PlacementHint
  };

  // Each stage's recomputations, then its own run.
  std::vector<std::vector<Run>> stages;
  size_t room = 0;    // what it was made for
  size_t height = 0;  // its offsets lie in [0, height); small values go above
  // Beside streamed values there are no offsets. This is then, by stage, the most that its own values will soon take.
  std::vector<size_t> coming_bytes{};
  double overhead_ns = 0;  // in recomputations and moves, when the engine followed it
};

}  // namespace remat::internal
