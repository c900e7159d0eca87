#pragma once

#include <remat/runtime/account/labels.h>
#include <remat/runtime/account/stats.h>

namespace remat::internal {

// The statistics that an engine knows, with the totals of `ops`.
Stats summarize(Engine& engine, const Labels& labels, const std::string& policy, std::vector<OpStats> ops);

// Leaves out one that is there already, and any past a limit.
void add_distinct_note(std::vector<std::string>& notes, std::string note);

}  // namespace remat::internal
