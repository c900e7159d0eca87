#include <remat/ops/convolution/engine_choice.h>

#include <remat/device/bytes.h>
#include <remat/device/check.h>

#include <absl/strings/str_format.h>

#include <algorithm>
#include <cmath>

namespace remat::internal {
namespace {

// Timings differ by this much from run to run, and under a budget a workspace has a cost of its own.
constexpr double kAsFast = 1.02;

}  // namespace

size_t choose_engine(std::span<const EngineReport> engines, size_t workspace_limit) {
  const auto by_workspace = [](const auto& a, const auto& b) { return a.workspace_bytes < b.workspace_bytes; };
  const size_t limit =
      std::max(workspace_limit, std::min_element(engines.begin(), engines.end(), by_workspace)->workspace_bytes);
  double best_ns = INFINITY;
  for (const EngineReport& engine : engines) {
    if (engine.workspace_bytes <= limit && engine.ns) best_ns = std::min(best_ns, *engine.ns);
  }
  const EngineReport* chosen = nullptr;
  for (const EngineReport& engine : engines) {
    if (engine.workspace_bytes > limit || engine.ns.value_or(INFINITY) > kAsFast * best_ns) continue;
    if (chosen == nullptr || (engine.ns && by_workspace(engine, *chosen))) chosen = &engine;
  }
  return static_cast<size_t>(chosen - engines.data());
}

std::optional<std::string> describe_lost_speed(const EngineSearch& search) {
  const EngineReport& chosen = search.choice();
  const auto wanted = [&](const EngineReport& engine) {
    return concat("wanted a workspace of ", format_bytes(engine.workspace_bytes), " (", engine.workspace_bytes,
                  " bytes) and has ", format_bytes(chosen.workspace_bytes));
  };
  const EngineReport& fastest = search.engines[choose_engine(search.engines, SIZE_MAX)];
  if (fastest.ns && chosen.ns && *chosen.ns > kAsFast * *fastest.ns) {
    return concat(wanted(fastest),
                  absl::StrFormat(", which costs %.1f us a run (%.1f us in place of %.1f)",
                                  (*chosen.ns - *fastest.ns) / 1e3, *chosen.ns / 1e3, *fastest.ns / 1e3));
  }
  const EngineReport& first = search.engines.front();
  if (first.ns || first.workspace_bytes <= chosen.workspace_bytes) return std::nullopt;
  return concat(wanted(first), "; that engine was not timed, so the cost is unknown");
}

}  // namespace remat::internal
