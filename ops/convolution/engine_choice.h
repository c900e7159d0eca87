// What a search of a convolution's engines found, and the choice among them.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace remat::internal {

struct EngineReport {
  int64_t index = 0;  // among the libraries' suggestions
  std::string name;
  size_t workspace_bytes = 0;
  std::optional<double> ns;  // nothing if it was not timed

  friend bool operator==(const EngineReport&, const EngineReport&) = default;
};

struct EngineSearch {
  std::vector<EngineReport> engines;  // in the order suggested; at least one
  size_t chosen = 0;

  const EngineReport& choice() const { return engines[chosen]; }
  friend bool operator==(const EngineSearch&, const EngineSearch&) = default;
};

// The fastest engine within the limit, or one nearly as fast with a smaller workspace. Without timings, the first
// within it. If none is within it, the one with the smallest workspace.
size_t choose_engine(std::span<const EngineReport> engines, size_t workspace_limit);

// If more workspace would have given a faster engine: how much, and what going without it costs.
std::optional<std::string> describe_lost_speed(const EngineSearch& search);

}  // namespace remat::internal
