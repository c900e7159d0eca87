#include <remat/ops/attention/tiled/ampere.h>
#include <remat/ops/attention/tiled/launch.h>

namespace remat::internal::tiled {
namespace {

constexpr Tuning tuning_for_ampere(Pass pass, int width) {
  return {1, 2, pass == Pass::kForward && width == kTile ? 3 : 2};
}

}  // namespace

bool is_built_for(const Card& card) {
  return std::ranges::any_of(std::array{__CUDA_ARCH_LIST__},
                             [&](int built) { return built >= 800 && built <= 100 * card.major + 10 * card.minor; });
}

void run_on_ampere(const Launch& launch, const Problem& problem, Pass pass) {
  launch_tuned<Ampere, tuning_for_ampere>(launch, problem, pass);
}

}  // namespace remat::internal::tiled
