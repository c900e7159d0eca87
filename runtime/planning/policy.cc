#include <remat/runtime/planning/policy.h>

#include <remat/base/check.h>

namespace remat::internal {

void Policy::set(const std::string& name) {
  if (name == "lru") {
    set([](const EvictionCandidate& candidate) { return 1 / candidate.staleness_ns; });
  } else if (name == "size") {
    set([](const EvictionCandidate& candidate) { return 1 / static_cast<double>(candidate.bytes); });
  } else {
    require(name == "auto" || name == "dtr", "there is no policy \"", name, "\"; choose auto, dtr, lru or size");
    engine_.set_score({});
    autopilot_.set_enabled(name == "auto");
  }
  name_ = name;
}

void Policy::set(EvictionScore score) {
  engine_.set_score(std::move(score));
  autopilot_.set_enabled(false);
  name_ = kCustom;
}

}  // namespace remat::internal
