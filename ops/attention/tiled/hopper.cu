#include <remat/ops/attention/tiled/hopper.h>
#include <remat/ops/attention/tiled/launch.h>

namespace remat::internal::tiled {
namespace {

// The fastest of those tried on an H200, for causal texts of 1,024 to 16,384 tokens and others of 512.
constexpr Tuning tuning_for_hopper(Pass pass, int width) {
  if (width == kWidestHead) return {pass == Pass::kKeyGrad ? 2 : 3, 4, 1};
  return {1, pass == Pass::kQueryGrad ? 3 : 2, pass == Pass::kForward ? 5 : 3};
}

}  // namespace

void run_on_hopper(const Launch& launch, const Problem& problem, Pass pass) {
  launch_tuned<Hopper, tuning_for_hopper>(launch, problem, pass);
}

}  // namespace remat::internal::tiled
