#include <remat/runtime/trace/sweep.h>

#include <remat/device/bytes.h>
#include <remat/device/check.h>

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

std::vector<BudgetCost> sweep_budgets(const Trace& trace, const ReplayOptions& options, size_t peak, int percent_step) {
  require(percent_step >= 1 && percent_step <= 100, "a sweep's step must be from 1 to 100 percent, got ", percent_step);
  std::vector<BudgetCost> rows;
  for (int percent = 100; percent > 0; percent -= percent_step) rows.push_back({percent, share_of(peak, percent), {}});
  std::atomic<size_t> next = 0;
  const auto work = [&, own = options]() mutable {
    for (size_t row = next++; row < rows.size(); row = next++) {
      own.budget = rows[row].budget_bytes;
      rows[row].slowdown = slowdown_of(trace, own);
    }
  };
  std::vector<std::future<void>> workers;
  while (workers.size() < std::clamp<size_t>(std::thread::hardware_concurrency(), 1, rows.size())) {
    workers.push_back(std::async(std::launch::async, work));
  }
  for (std::future<void>& worker : workers) worker.get();
  return rows;
}

void print_sweep(std::ostream& out, const std::vector<BudgetCost>& sweep, size_t smallest, size_t peak) {
  out << absl::StrFormat("%7s %14s %14s\n", "budget", "bytes", "slowdown");
  for (const BudgetCost& row : sweep) {
    out << absl::StrFormat("%6d%% %14d %14s\n", row.percent, row.budget_bytes,
                           row.slowdown ? absl::StrFormat("%.4f", *row.slowdown) : "out of memory");
  }
  out << absl::StrFormat("smallest budget that works: %d bytes (%s, %.1f%% of the peak)\n", smallest,
                         format_bytes(smallest), 100 * static_cast<double>(smallest) / static_cast<double>(peak));
}

}  // namespace remat::internal
