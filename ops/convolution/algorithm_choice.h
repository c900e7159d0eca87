// What a search of a convolution's algorithms found, and the choice among them.
// cuDNN calls its algorithms engines, and so do messages and files; in the code that word is kept for remat's own.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace remat::internal {

struct AlgorithmReport {
  int64_t index = 0;  // among the libraries' suggestions
  std::string name;
  size_t workspace_bytes = 0;
  std::optional<double> ns;  // nothing if it was not timed

  friend bool operator==(const AlgorithmReport&, const AlgorithmReport&) = default;
};

struct AlgorithmSearch {
  std::vector<AlgorithmReport> algorithms;  // in the order suggested; at least one
  size_t chosen = 0;

  const AlgorithmReport& choice() const { return algorithms[chosen]; }
  friend bool operator==(const AlgorithmSearch&, const AlgorithmSearch&) = default;
};

// The fastest algorithm within the limit, or one nearly as fast with a smaller workspace. Without timings, the first
// within it. If none is within it, the one with the smallest workspace.
size_t choose_algorithm(std::span<const AlgorithmReport> algorithms, size_t workspace_limit);

// If more workspace would have given a faster algorithm: how much, and what going without it costs.
std::optional<std::string> describe_lost_speed(const AlgorithmSearch& search);

}  // namespace remat::internal
