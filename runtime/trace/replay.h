#pragma once

#include <remat/runtime/profile.h>
#include <remat/runtime/stats.h>
#include <remat/runtime/trace/trace.h>

#include <iosfwd>

namespace remat::internal {

struct ReplayOptions {
  size_t budget = size_t{1} << 62U;
  std::string policy = "auto";
  size_t steps = 3;                  // it goes round the file's steps
  std::ostream* schedule = nullptr;  // gets the last step's
  double planning_effort = 1;
  uint64_t most_recomputations = UINT64_MAX;  // in one step; more count as OutOfMemory
  bool profile = false;                       // the last step; not with a schedule
};

struct ReplayResult {
  struct StepResult {
    double compute_ns;   // each op once
    double overhead_ns;  // recomputations and moves
    double planning_seconds;

    double slowdown() const { return compute_ns == 0 ? 1 : 1 + overhead_ns / compute_ns; }
  };
  std::vector<StepResult> steps;
  Stats stats;
  Profile profile;
};

// Drives the engine and its arena with no kernels. It waits for planning between steps, so its results repeat. Throws
// OutOfMemory if the budget is too small.
ReplayResult replay(const Trace& trace, const ReplayOptions& options);

// The policy that stands for a device's in a replay, which cannot call a user's score.
inline std::string replayable_policy(const std::string& policy) { return policy == "custom" ? "dtr" : policy; }

// With nothing evicted.
size_t unconstrained_peak(const Trace& trace);

}  // namespace remat::internal
