// Adds rows to the places that their sorted keys name, with no atomics, so that the order of each sum is fixed.
//
// One thread adds up a whole run of equal keys. So that a long run does not take it long, sums are made ahead, by
// levels. Level 0 is the rows in sorted order. An item of the next level is the sum of kFanIn items, and is made only
// if all their keys are equal. A run then takes the highest items that lie within it.
#pragma once

#include <remat/ops/indexing/kernels.h>

namespace remat::internal {

// Where the items above level 0 lie, in a workspace of [outer, item_count, inner].
struct SumLevels {
  static constexpr int kFanInBits = 5;
  static constexpr int64_t kFanIn = int64_t{1} << kFanInBits;
  // Fewer items would save less than their launch costs.
  static constexpr int64_t kLeastItems = 8;

  explicit SumLevels(int64_t row_count) : rows(row_count) {
    while (size(top + 1) >= kLeastItems) ++top;
    item_count = start(top + 1);
  }
  REMAT_KERNEL int64_t size(int level) const { return rows >> (kFanInBits * level); }
  REMAT_KERNEL int64_t start(int level) const {
    int64_t items = 0;
    while (--level > 0) items += size(level);
    return items;
  }

  int64_t rows;
  int64_t item_count = 0;
  int top = 0;
};

template <class T, int N>
struct SortedRows {
  // Unsigned, so that an overflow wraps around.
  using Total = std::conditional_t<std::is_integral_v<T>, uint64_t, float>;
  using Totals = Array<Total, N>;

  RowsShape shape;
  SumLevels levels;
  const T* rows;
  const int64_t* keys;  // one that equals shape.length goes nowhere
  const int64_t* positions;
  Totals* sums;

  REMAT_KERNEL static Totals load(const T* at) {
    const Pack<T, N> pack = load_pack<N>(at);
    Totals wide;
    REMAT_UNROLL
    for (int i = 0; i < N; ++i) wide[i] = static_cast<Total>(widen(pack[i]));
    return wide;
  }
  REMAT_KERNEL Totals& sum_at(const RowsShape::Place& place, int64_t item) const {
    return sums[shape.at(place, item, levels.item_count) / N];
  }

  REMAT_KERNEL void add(Totals& total, const RowsShape::Place& place, int level, int64_t begin, int64_t end) const {
    const int64_t start = levels.start(level);
    for (; begin < end; begin += kLoadsInFlight) {
      Array<Totals, kLoadsInFlight> loaded{};
      REMAT_UNROLL
      for (int k = 0; k < kLoadsInFlight; ++k) {
        if (begin + k >= end) continue;
        loaded[k] = level == 0 ? load(rows + shape.at(place, positions[begin + k], levels.rows))
                               : sum_at(place, start + begin + k);
      }
      REMAT_UNROLL
      for (int k = 0; k < kLoadsInFlight * N; ++k) total[k % N] += loaded[k / N][k % N];
    }
  }

  // Its steps double and then halve, so a short run takes few.
  REMAT_KERNEL int64_t end_of_run(int64_t first) const {
    const auto is_in_run = [&](int64_t row) { return row < levels.rows && keys[row] == keys[first]; };
    int64_t last = first;
    int64_t step = 1;
    for (; is_in_run(last + step); step *= 2) last += step;
    while ((step /= 2) > 0) last += is_in_run(last + step) ? step : 0;
    return last + 1;
  }
};

template <class T, int N>
struct SumLevelKernel {
  SortedRows<T, N> sorted;
  RowsShape items;  // its picks are the level's
  int level;

  REMAT_KERNEL void operator()(int64_t pack) const {
    const RowsShape::Place place = items.locate(pack * N);
    const int bits = SumLevels::kFanInBits * level;
    const int64_t key = sorted.keys[place.pick << bits];
    if (key == items.length || sorted.keys[((place.pick + 1) << bits) - 1] != key) return;
    typename SortedRows<T, N>::Totals total{};
    sorted.add(total, place, level - 1, place.pick * SumLevels::kFanIn, (place.pick + 1) * SumLevels::kFanIn);
    sorted.sum_at(place, sorted.levels.start(level) + place.pick) = total;
  }
};

template <class T, int N>
struct AddRowsKernel {
  SortedRows<T, N> sorted;
  T* target;

  REMAT_KERNEL void operator()(int64_t pack) const {
    constexpr int64_t kFanIn = SumLevels::kFanIn;
    const RowsShape& shape = sorted.shape;
    const RowsShape::Place place = shape.locate(pack * N);
    const int64_t key = sorted.keys[place.pick];
    if (key == shape.length || (place.pick > 0 && sorted.keys[place.pick - 1] == key)) return;
    T* at = target + shape.at(place, key, shape.length);
    auto total = sorted.load(at);
    int64_t begin = place.pick;
    int64_t end = sorted.end_of_run(begin);
    int level = 0;
    for (; level < sorted.levels.top && ceil_div(begin, kFanIn) < end / kFanIn; ++level) {
      sorted.add(total, place, level, begin, ceil_div(begin, kFanIn) * kFanIn);
      sorted.add(total, place, level, end / kFanIn * kFanIn, end);
      begin = ceil_div(begin, kFanIn);
      end /= kFanIn;
    }
    sorted.add(total, place, level, begin, end);
    Pack<T, N> result;
    REMAT_UNROLL
    for (int i = 0; i < N; ++i) result[i] = narrow<T>(total[i]);
    store_pack(at, result);
  }
};

}  // namespace remat::internal
