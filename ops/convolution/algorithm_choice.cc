#include <remat/ops/convolution/algorithm_choice.h>

#include <remat/base/bytes.h>
#include <remat/base/check.h>

#include <absl/strings/str_format.h>

#include <algorithm>
#include <cmath>

namespace remat::internal {
namespace {

// Timings differ by this much from run to run, and under a budget a workspace has a cost of its own.
constexpr double kAsFast = 1.02;

}  // namespace

size_t choose_algorithm(std::span<const AlgorithmReport> algorithms, size_t workspace_limit) {
  const auto by_workspace = [](const auto& a, const auto& b) { return a.workspace_bytes < b.workspace_bytes; };
  const size_t limit =
      std::max(workspace_limit, std::min_element(algorithms.begin(), algorithms.end(), by_workspace)->workspace_bytes);
  double best_ns = INFINITY;
  for (const AlgorithmReport& algorithm : algorithms) {
    if (algorithm.workspace_bytes <= limit && algorithm.ns) best_ns = std::min(best_ns, *algorithm.ns);
  }
  const AlgorithmReport* chosen = nullptr;
  for (const AlgorithmReport& algorithm : algorithms) {
    if (algorithm.workspace_bytes > limit || algorithm.ns.value_or(INFINITY) > kAsFast * best_ns) continue;
    if (chosen == nullptr || (algorithm.ns && by_workspace(algorithm, *chosen))) chosen = &algorithm;
  }
  return static_cast<size_t>(chosen - algorithms.data());
}

std::optional<std::string> describe_lost_speed(const AlgorithmSearch& search) {
  const AlgorithmReport& chosen = search.choice();
  const auto wanted = [&](const AlgorithmReport& algorithm) {
    return concat("wanted a workspace of ", format_bytes(algorithm.workspace_bytes), " (", algorithm.workspace_bytes,
                  " bytes) and has ", format_bytes(chosen.workspace_bytes));
  };
  const AlgorithmReport& fastest = search.algorithms[choose_algorithm(search.algorithms, SIZE_MAX)];
  if (fastest.ns && chosen.ns && *chosen.ns > kAsFast * *fastest.ns) {
    return concat(wanted(fastest),
                  absl::StrFormat(", which costs %.1f us a run (%.1f us in place of %.1f)",
                                  (*chosen.ns - *fastest.ns) / 1e3, *chosen.ns / 1e3, *fastest.ns / 1e3));
  }
  const AlgorithmReport& first = search.algorithms.front();
  if (first.ns || first.workspace_bytes <= chosen.workspace_bytes) return std::nullopt;
  return concat(wanted(first), "; that engine was not timed, so the cost is unknown");
}

}  // namespace remat::internal
