#pragma once

#include <remat/runtime/planning/step.h>

#include <cstddef>
#include <cstdint>
#include <vector>

namespace remat::internal {

// What to drop, copy and recompute before each stage of a step, and where each block goes. It is advice: the engine
// still checks every placement and rebuilds any input that is missing, so a plan that does not fit costs time, never
// bits.
struct Plan {
  struct Fetch {
    uint32_t value;
    size_t offset;
  };
  struct Run {
    // What happens first, in this order.
    std::vector<uint32_t> sends;
    std::vector<uint32_t> drops;
    std::vector<Fetch> fetches;
    uint32_t first_output = 0;  // the op is the producer of this value and of those that follow it
    uint32_t output_count = 0;
    std::vector<size_t> offsets;  // for each output, then the workspace; see PlacementHint
  };

  // Each stage's recomputations, then its own run.
  std::vector<std::vector<Run>> stages;
  Step::Pressure pressure = Step::Pressure::kEvicts;  // of the step that it was made for
  size_t room = 0;                                    // and that step's
  size_t height = 0;                                  // its offsets lie in [0, height); small values go above
  // Weights that are streamed come and go all over the arena, so a plan beside them has no offsets. It has, by stage,
  // the bytes of theirs that must be ready to leave, if the link is to keep up with the growth of its own.
  std::vector<size_t> coming_bytes{};
  double overhead_ns = 0;  // in recomputations, moves and stalls, when the engine followed it
};

}  // namespace remat::internal
