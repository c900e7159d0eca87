// A trace at many budgets.
#pragma once

#include <remat/runtime/trace/forecast.h>
#include <remat/runtime/trace/replay.h>

namespace remat::internal {

size_t share_of(size_t peak, double percent);

// That of the last step; nothing if it runs out of memory.
std::optional<double> slowdown_of(const Trace& trace, const ReplayOptions& options);
bool works(const Trace& trace, ReplayOptions options);
size_t smallest_budget(const Trace& trace, ReplayOptions options, size_t peak);
// With `out`, it also prints a table, each row as soon as it is known.
std::vector<BudgetCost> sweep_budgets(const Trace& trace, const ReplayOptions& options, size_t peak, int percent_step,
                                      std::ostream* out = nullptr);
void print_smallest_budget(std::ostream& out, size_t smallest, size_t peak);

}  // namespace remat::internal
