// First fit in some order; then what did not fit moves forward in that order, and it is tried again.
#include <remat/runtime/planning/packer.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <random>

namespace remat::internal {
namespace {

Packing first_fit(const std::vector<Interval>& intervals, const std::vector<uint32_t>& order, int64_t room,
                  uint64_t& work) {
  struct Placed {
    uint32_t first, last;
    int64_t begin, end;
  };
  std::vector<Placed> placed;  // by offset
  placed.reserve(order.size());
  Packing packing{std::vector<int64_t>(intervals.size(), Packing::kUnplaced)};
  for (const uint32_t index : order) {
    const Interval& interval = intervals[index];
    int64_t offset = 0;
    auto other = placed.begin();
    for (; other != placed.end() && other->begin < offset + interval.bytes; ++other) {
      const bool overlaps = std::max(other->first, interval.first) <= std::min(other->last, interval.last);
      offset = std::max(offset, overlaps ? other->end : 0);
    }
    work += 40 + placed.size() / 2 + static_cast<uint64_t>(other - placed.begin());
    if (offset + interval.bytes > room) {
      packing.unplaced_bytes += interval.bytes;
      continue;
    }
    packing.offsets[index] = offset;
    placed.insert(std::partition_point(placed.begin(), other, [&](const Placed& p) { return p.begin <= offset; }),
                  {interval.first, interval.last, offset, offset + interval.bytes});
  }
  return packing;
}

std::vector<uint32_t> starting_order(const std::vector<Interval>& intervals, double weight_of_length) {
  std::vector<double> keys;
  for (const Interval& interval : intervals) {
    keys.push_back(weight_of_length * std::log(interval.last - interval.first + 1) +
                   (1 - weight_of_length) * std::log(static_cast<double>(interval.bytes)));
  }
  std::vector<uint32_t> order(intervals.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](uint32_t a, uint32_t b) { return keys[a] > keys[b]; });
  return order;
}

}  // namespace

Packing pack(const std::vector<Interval>& intervals, int64_t room, uint64_t work, const std::stop_token& stop) {
  uint64_t spent = 0;
  std::optional<Packing> best;
  std::vector<uint32_t> order;
  for (const double weight_of_length : {0.5, 0.01, 0.99}) {
    std::vector<uint32_t> candidate = starting_order(intervals, weight_of_length);
    Packing packing = first_fit(intervals, candidate, room, spent);
    if (!best || packing.unplaced_bytes < best->unplaced_bytes) {
      best = std::move(packing);
      order = std::move(candidate);
    }
    if (best->unplaced_bytes == 0 || spent >= work) return *best;
  }

  std::mt19937_64 random(0);
  Packing current = *best;
  while (best->unplaced_bytes > 0 && spent < work && !stop.stop_requested()) {
    std::vector<uint32_t> candidate = order;
    std::vector<size_t> unplaced;
    for (size_t at = 0; at < order.size(); ++at) {
      if (current.offsets[order[at]] == Packing::kUnplaced) unplaced.push_back(at);
    }
    const size_t chosen = unplaced[random() % unplaced.size()];
    const bool all = random() % 4 == 0;
    for (const size_t at : unplaced) {
      if (!all && at != chosen) continue;
      const auto from = candidate.begin() + static_cast<ptrdiff_t>(at);
      std::rotate(candidate.begin() + static_cast<ptrdiff_t>(random() % (at + 1)), from, from + 1);
    }
    Packing packing = first_fit(intervals, candidate, room, spent);
    if (packing.unplaced_bytes > current.unplaced_bytes && random() % 16 != 0) continue;
    if (packing.unplaced_bytes < best->unplaced_bytes) best = packing;
    current = std::move(packing);
    order = std::move(candidate);
  }
  return *best;
}

}  // namespace remat::internal
