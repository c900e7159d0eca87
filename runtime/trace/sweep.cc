#include <remat/runtime/trace/sweep.h>

#include <remat/base/bytes.h>
#include <remat/base/check.h>

#include <absl/strings/str_format.h>

#include <atomic>
#include <future>
#include <thread>

namespace remat::internal {

size_t share_of(size_t peak, double percent) { return static_cast<size_t>(static_cast<double>(peak) * percent / 100); }

std::optional<double> slowdown_of(const Trace& trace, const ReplayOptions& options) {
  try {
    return replay(trace, options).steps.back().slowdown();
  } catch (const OutOfMemory&) {
    return std::nullopt;
  }
}

// A step that has not been seen runs without a plan, so the first steps decide.
bool works(const Trace& trace, ReplayOptions options) {
  options.steps = trace.steps.size();
  return slowdown_of(trace, options).has_value();
}

size_t smallest_budget(const Trace& trace, ReplayOptions options, size_t peak) {
  size_t failing = 0;
  size_t working = peak;
  while (working - failing > std::max<size_t>(peak / 2000, 1)) {
    options.budget = failing + (working - failing) / 2;
    (works(trace, options) ? working : failing) = options.budget;
  }
  return working;
}

std::vector<BudgetCost> sweep_budgets(const Trace& trace, const ReplayOptions& options, size_t peak, int percent_step,
                                      std::ostream* out) {
  require(percent_step >= 1 && percent_step <= 100, "a sweep's step must be from 1 to 100 percent, got ", percent_step);
  std::vector<std::packaged_task<BudgetCost()>> replays;
  std::vector<std::future<BudgetCost>> results;
  for (int percent = 100; percent > 0; percent -= percent_step) {
    replays.emplace_back([&, percent, own = options]() mutable {
      own.budget = share_of(peak, percent);
      return BudgetCost{percent, own.budget, slowdown_of(trace, own)};
    });
    results.push_back(replays.back().get_future());
  }
  std::atomic<size_t> next = 0;
  std::vector<std::jthread> workers;
  while (workers.size() < std::clamp<size_t>(std::thread::hardware_concurrency(), 1, replays.size())) {
    workers.emplace_back([&] {
      for (size_t row = next++; row < replays.size(); row = next++) replays[row]();
    });
  }

  if (out != nullptr) *out << absl::StrFormat("%7s %14s %14s\n", "budget", "bytes", "slowdown");
  std::vector<BudgetCost> rows;
  for (std::future<BudgetCost>& result : results) {
    const BudgetCost& row = rows.emplace_back(result.get());
    if (out == nullptr) continue;
    *out << absl::StrFormat("%6d%% %14d %14s\n", row.percent, row.budget_bytes,
                            row.slowdown ? absl::StrFormat("%.4f", *row.slowdown) : "out of memory")
         << std::flush;
  }
  return rows;
}

void print_smallest_budget(std::ostream& out, size_t smallest, size_t peak) {
  out << absl::StrFormat("smallest budget that works: %d bytes (%s, %.1f%% of the peak)\n", smallest,
                         format_bytes(smallest), 100 * static_cast<double>(smallest) / static_cast<double>(peak));
}

}  // namespace remat::internal
