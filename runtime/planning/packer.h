#pragma once

#include <cstdint>
#include <stop_token>
#include <vector>

namespace remat::internal {

// A block that is resident from one run to another, both included.
struct Interval {
  uint32_t first;
  uint32_t last;
  int64_t bytes;
};

struct Packing {
  static constexpr int64_t kUnplaced = -1;
  std::vector<int64_t> offsets;
  int64_t unplaced_bytes = 0;
};

// Gives intervals that overlap in time separate places in [0, room), leaving as few bytes unplaced as it can. It stops
// when all are placed, or after about `work` comparisons.
Packing pack(const std::vector<Interval>& intervals, int64_t room, uint64_t work, const std::stop_token& stop);

}  // namespace remat::internal
