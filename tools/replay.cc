// Replays a trace on the real engine and arena, with no kernels and no GPU.
#include <remat/device/check.h>
#include <remat/remat.h>
#include <remat/runtime/trace/replay.h>

#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>

#include <atomic>
#include <future>
#include <iostream>
#include <thread>

#include "command_line.h"

ABSL_FLAG(std::string, budget, "100%",
          "bytes, as in 2GiB or 512M, or a share of the peak with nothing evicted, as in 40%");
ABSL_FLAG(std::string, policy, "auto", "auto, dtr, lru or size");
ABSL_FLAG(int64_t, steps, 3, "how many steps to play; auto follows a plan from the third");
ABSL_FLAG(std::string, stats, "", "write the statistics of all steps to this JSON file");
ABSL_FLAG(std::string, schedule, "", "write the last step's schedule to this file");
ABSL_FLAG(bool, sweep, false, "print the slowdown at each budget, and the smallest budget that works");
ABSL_FLAG(int, sweep_step, 10, "percent of the peak between a sweep's budgets");

namespace remat::internal {
namespace {

using absl::GetFlag;

size_t share_of(size_t peak, double percent) { return static_cast<size_t>(static_cast<double>(peak) * percent / 100); }

size_t budget_from(const std::string& text, size_t peak) {
  if (!text.ends_with('%')) return parse_bytes(text);
  double percent = 0;
  require(absl::SimpleAtod(text.substr(0, text.size() - 1), &percent) && percent > 0 && percent <= 10'000,
          "cannot read \"", text, "\" as a budget; a share is a number above 0 and up to 10000, as in 40%");
  return share_of(peak, percent);
}

std::optional<double> slowdown_at(const Trace& trace, ReplayOptions options, size_t budget) {
  options.budget = budget;
  try {
    return replay(trace, options).steps.back().slowdown();
  } catch (const OutOfMemory&) {
    return std::nullopt;
  }
}

// A step that has not been seen runs without a plan, so the first steps decide whether a budget works.
size_t smallest_budget(const Trace& trace, ReplayOptions options, size_t peak) {
  options.steps = trace.steps.size();
  size_t failing = 0;
  size_t working = peak;
  while (working - failing > std::max<size_t>(peak / 2000, 1)) {
    const size_t middle = failing + (working - failing) / 2;
    (slowdown_at(trace, options, middle) ? working : failing) = middle;
  }
  return working;
}

void sweep(const Trace& trace, const ReplayOptions& options, size_t peak) {
  std::vector<int> percents;
  for (int percent = 100; percent > 0; percent -= GetFlag(FLAGS_sweep_step)) percents.push_back(percent);
  std::vector<std::packaged_task<std::optional<double>()>> rows;
  std::vector<std::future<std::optional<double>>> slowdowns;
  for (const int percent : percents) {
    rows.emplace_back([&, percent] { return slowdown_at(trace, options, share_of(peak, percent)); });
    slowdowns.push_back(rows.back().get_future());
  }
  std::atomic<size_t> next = 0;
  std::vector<std::jthread> workers;
  while (workers.size() < std::max(1U, std::thread::hardware_concurrency())) {
    workers.emplace_back([&] {
      for (size_t row = next++; row < rows.size(); row = next++) rows[row]();
    });
  }

  std::cout << absl::StrFormat("%7s %14s %14s\n", "budget", "bytes", "slowdown");
  for (size_t row = 0; row < percents.size(); ++row) {
    const std::optional<double> slowdown = slowdowns[row].get();
    std::cout << absl::StrFormat("%6d%% %14d %14s\n", percents[row], share_of(peak, percents[row]),
                                 slowdown ? absl::StrFormat("%.4f", *slowdown) : "out of memory")
              << std::flush;
  }
  const size_t smallest = smallest_budget(trace, options, peak);
  std::cout << absl::StrFormat("smallest budget that works: %d bytes (%s, %.1f%% of the peak)\n", smallest,
                               format_bytes(smallest), 100 * static_cast<double>(smallest) / static_cast<double>(peak));
}

void replay_once(const Trace& trace, ReplayOptions options) {
  std::ostringstream schedule;
  if (!GetFlag(FLAGS_schedule).empty()) options.schedule = &schedule;
  ReplayResult result;
  try {
    result = replay(trace, options);
  } catch (const OutOfMemory& error) {
    fail("out of memory: ", error.what(), ". --sweep finds the smallest budget that works.");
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
  if (!GetFlag(FLAGS_stats).empty()) examples::write_file(GetFlag(FLAGS_stats), result.stats.to_json());
  if (options.schedule != nullptr) examples::write_file(GetFlag(FLAGS_schedule), schedule.str());
}

int run(const std::vector<std::string>& arguments) {
  require(GetFlag(FLAGS_steps) >= 1, "--steps must be at least 1");
  require(GetFlag(FLAGS_sweep_step) >= 1 && GetFlag(FLAGS_sweep_step) <= 100, "--sweep-step must be from 1 to 100");
  for (const std::string& path : {GetFlag(FLAGS_stats), GetFlag(FLAGS_schedule)}) {
    require(path.empty() || !GetFlag(FLAGS_sweep), "--stats and --schedule are for one budget, not for --sweep");
    examples::require_writable(path);
  }
  const Trace trace = read_trace(arguments[0]);
  const size_t peak = unconstrained_peak(trace);
  const ReplayOptions options{.budget = budget_from(GetFlag(FLAGS_budget), peak),
                              .policy = GetFlag(FLAGS_policy),
                              .steps = static_cast<size_t>(GetFlag(FLAGS_steps))};
  replay(trace, {.policy = options.policy, .steps = 0});  // rejects an unknown policy before any thread starts
  std::cout << (trace.workload.empty() ? arguments[0] : trace.workload) << ": peak " << format_bytes(peak) << " ("
            << peak << " bytes) with nothing evicted; policy " << options.policy << '\n';
  GetFlag(FLAGS_sweep) ? sweep(trace, options, peak) : replay_once(trace, options);
  return 0;
}

}  // namespace
}  // namespace remat::internal

int main(int argc, char** argv) {
  return examples::run_program(
      argc, argv, {"remat-replay TRACE [flags]: plays a trace on remat's engine, with no kernels.", __FILE__, 1},
      remat::internal::run);
}
