#include <remat/runtime/inspect/profiler.h>
#include <remat/runtime/trace/forecast_state.h>

namespace remat {

Profile Forecast::profile(std::optional<size_t> budget) const {
  using namespace internal;
  Profile profile;
  replay(*state_->trace, state_->within(budget.value_or(state_->options.budget)),
         [&](Engine& engine, const Labels& labels, const std::function<void()>& play) {
           Profiler profiler(engine, labels);
           play();
           profile = profiler.finish();
         });
  profile.device = "replay";
  profile.policy = state_->options.policy;
  profile.budget_bytes = budget;
  profile.forecast = *this;
  return profile;
}

}  // namespace remat
