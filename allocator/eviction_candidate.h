#pragma once

#include <cstddef>
#include <functional>

namespace remat {

// A tensor that could be evicted.
struct EvictionCandidate {
  double cost_ns;  // to recompute it, with the evicted tensors next to it in the lineage
  size_t bytes;
  double staleness_ns;  // the time that ops have taken since it was last used; above 0
};

// The candidate with the lowest score is evicted first.
using EvictionScore = std::function<double(const EvictionCandidate&)>;

}  // namespace remat
