#pragma once

#include <remat/runtime/planning/plan.h>
#include <remat/runtime/planning/step.h>

#include <optional>
#include <stop_token>

namespace remat::internal {

// The best plan found for running `step` in `room` bytes, judged by playing it on the engine. The search is bounded by
// its own count of work, so the same arguments give the same plan; an `effort` of 1 is at most about 9 s. It
// starts from `relative`, a plan for the same ops in other sizes, if there is one.
std::optional<Plan> make_plan(const Step& step, size_t room, double effort, const std::stop_token& stop = {},
                              const Plan* relative = nullptr);

}  // namespace remat::internal
