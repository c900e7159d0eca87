// Traces, as start_trace() and stop_trace() write them, played on the real engine with no kernels.
#pragma once

#include <remat/runtime/account/stats.h>
#include <remat/runtime/trace/forecast.h>

namespace remat {

struct ReplayOptions {
  size_t budget = size_t{1} << 62U;
  std::string policy = "auto";
  size_t steps = 3;                           // it goes round the file's steps
  std::ostream* schedule = nullptr;           // gets the last step's
  double planning_effort = 1;                 // 1 is what a device spends on a plan
  uint64_t most_recomputations = UINT64_MAX;  // in one step; more count as OutOfMemory
  size_t host_budget = 0;
  double link_gb_per_s = 25;  // in each direction
};

struct ReplayResult {
  struct StepResult {
    double compute_ns;   // each op once
    double overhead_ns;  // recomputations, moves and stalls
    double planning_seconds;

    double slowdown() const { return compute_ns == 0 ? 1 : 1 + overhead_ns / compute_ns; }
  };
  std::vector<StepResult> steps;
  Stats stats;
};

class TraceFile {
 public:
  // Throws an Error that names the file and the line at fault.
  explicit TraceFile(const std::string& path);

  // What the file's header says was run; may be empty.
  const std::string& workload() const;
  // With nothing evicted. Each call plays the trace.
  size_t peak_bytes() const;
  // It waits for planning between steps, so its results repeat. Throws OutOfMemory if the budget is too small.
  ReplayResult replay(const ReplayOptions& options) const;
  // Prints the slowdown at each share of the peak, and then the smallest budget that works.
  void print_sweep(std::ostream& out, const ReplayOptions& options, int percent_step = 10) const;
  // For quicker answers, and for a profile.
  Forecast forecast(const std::string& policy = "auto") const { return {trace_, policy}; }

 private:
  std::shared_ptr<const internal::Trace> trace_;
};

}  // namespace remat
