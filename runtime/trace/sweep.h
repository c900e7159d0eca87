// A trace at many budgets.
#pragma once

#include <remat/runtime/forecast.h>
#include <remat/runtime/trace/replay.h>

namespace remat::internal {

size_t share_of(size_t peak, double percent);

// That of the last step; nothing if it runs out of memory.
std::optional<double> slowdown_of(const Trace& trace, const ReplayOptions& options);
bool works(const Trace& trace, ReplayOptions options);
size_t smallest_budget(const Trace& trace, ReplayOptions options, size_t peak);
std::vector<BudgetCost> sweep_budgets(const Trace& trace, const ReplayOptions& options, size_t peak, int percent_step);

void print_sweep(std::ostream& out, const std::vector<BudgetCost>& sweep, size_t smallest, size_t peak);

}  // namespace remat::internal
