#pragma once

#include <remat/runtime/account/stats.h>
#include <remat/runtime/engine/engine.h>

namespace remat::internal {

// The statistics that an engine knows, with the totals of `ops`.
Stats summarize(Engine& engine, const std::string& policy, std::vector<OpStats> ops);

}  // namespace remat::internal
