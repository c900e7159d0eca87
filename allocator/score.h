#pragma once

#include <cstddef>
#include <limits>

namespace remat::internal {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

// The tensor with the lowest score is evicted first.
constexpr double dtr_score(double cost_ns, size_t bytes, double staleness_ns) {
  return cost_ns / (static_cast<double>(bytes) * staleness_ns);
}

// A copy within a GPU's memory: a launch, then about 0.5 ms a GiB.
constexpr double move_cost_ns(size_t bytes) { return 2000.0 + static_cast<double>(bytes) / 2000.0; }
// A copy between a GPU and pinned memory on the host.
inline constexpr double kLinkLatencyNs = 5000;
constexpr double link_cost_ns(size_t bytes, double bytes_per_ns) {
  return kLinkLatencyNs + static_cast<double>(bytes) / bytes_per_ns;
}

}  // namespace remat::internal
