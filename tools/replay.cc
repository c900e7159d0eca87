// Replays a trace on the real engine and arena, with no kernels and no GPU.
#include <remat/cli.h>
#include <remat/traces.h>

#include <absl/strings/str_format.h>

#include <iostream>
#include <sstream>

ABSL_FLAG(std::string, budget, "100%",
          "bytes, as in 2GiB or 512M, or a share of the peak with nothing evicted, as in 40%");
ABSL_FLAG(std::string, host_budget, "0", "bytes of the host's memory in which tensors may wait");
ABSL_FLAG(double, link, 25, "the speed of copies to and from the host, in GB/s each way");
ABSL_FLAG(std::string, policy, "auto", "auto, dtr, lru or size");
ABSL_FLAG(int64_t, steps, 3, "how many steps to play; auto follows a plan from the third");
ABSL_FLAG(std::string, stats, "", "write the statistics of all steps to this JSON file");
ABSL_FLAG(std::string, schedule, "", "write the last step's schedule to this file");
ABSL_FLAG(bool, sweep, false, "print the slowdown at each budget, and the smallest budget that works");
ABSL_FLAG(int, sweep_step, 10, "percent of the peak between a sweep's budgets");

namespace {

using absl::GetFlag;
using namespace remat;
using namespace remat::cli;

void replay_once(const TraceFile& trace, ReplayOptions options) {
  std::ostringstream schedule;
  if (!GetFlag(FLAGS_schedule).empty()) options.schedule = &schedule;
  ReplayResult result;
  try {
    result = trace.replay(options);
  } catch (const OutOfMemory& error) {
    throw DoesNotFit(concat("out of memory: ", error.what(), ". --sweep finds the smallest budget that works."));
  }
  for (size_t i = 0; i < result.steps.size(); ++i) {
    const ReplayResult::StepResult& step = result.steps[i];
    std::cout << absl::StrFormat("step %d: %.3f ms, slowdown %.4f", i + 1, (step.compute_ns + step.overhead_ns) / 1e6,
                                 step.slowdown())
              << (step.planning_seconds < 0.01 ? ""
                                               : absl::StrFormat(", after %.1f s of planning", step.planning_seconds))
              << '\n';
  }
  std::cout << '\n' << result.stats << std::flush;
  if (!GetFlag(FLAGS_stats).empty()) write_file(GetFlag(FLAGS_stats), result.stats.to_json());
  if (options.schedule != nullptr) write_file(GetFlag(FLAGS_schedule), schedule.str());
}

int run(const std::vector<std::string>& arguments) {
  require(GetFlag(FLAGS_steps) >= 1, "--steps must be at least 1");
  require(GetFlag(FLAGS_sweep_step) >= 1 && GetFlag(FLAGS_sweep_step) <= 100, "--sweep-step must be from 1 to 100");
  require(!GetFlag(FLAGS_sweep) || (GetFlag(FLAGS_stats) + GetFlag(FLAGS_schedule)).empty(),
          "--stats and --schedule are for one budget, not for --sweep");
  const NamedPaths outputs{{"--stats", GetFlag(FLAGS_stats)}, {"--schedule", GetFlag(FLAGS_schedule)}};
  require_apart(outputs, {"the trace", arguments[0]});
  require_writable(outputs);
  const TraceFile trace(arguments[0]);
  const size_t peak = trace.peak_bytes();
  const ReplayOptions options{.budget = budget_of(GetFlag(FLAGS_budget), [&] { return peak; }),
                              .policy = GetFlag(FLAGS_policy),
                              .steps = static_cast<size_t>(GetFlag(FLAGS_steps)),
                              .host_budget = host_budget_of(GetFlag(FLAGS_host_budget)),
                              .link_gb_per_s = GetFlag(FLAGS_link)};
  // It rejects a bad policy or speed before any thread starts.
  trace.replay({.policy = options.policy, .steps = 0, .link_gb_per_s = options.link_gb_per_s});
  std::cout << (trace.workload().empty() ? arguments[0] : trace.workload()) << ": peak " << format_bytes(peak) << " ("
            << peak << " bytes) with nothing evicted; policy " << options.policy << '\n';
  if (GetFlag(FLAGS_sweep)) {
    trace.print_sweep(std::cout, options, GetFlag(FLAGS_sweep_step));
  } else {
    replay_once(trace, options);
  }
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  return run_program(
      argc, argv, {"remat-replay TRACE [flags]: plays a trace on remat's engine, with no kernels.", __FILE__, 1}, run);
}
