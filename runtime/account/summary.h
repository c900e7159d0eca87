#pragma once

#include <remat/runtime/account/labels.h>
#include <remat/runtime/account/stats.h>

namespace remat::internal {

// The statistics that an engine knows, with the totals of `ops`.
Stats summarize(Engine& engine, const Labels& labels, const std::string& policy, std::vector<OpStats> ops);

}  // namespace remat::internal
