// A Team's pass over one row of dense tensors that start on a pack.
#pragma once

#include <remat/ops/kernel/launch.h>

namespace remat::internal {

// N neighbouring elements, from this index in the tensor.
template <int N>
struct Run {
  static constexpr int kWidth = N;
  int64_t at;

  template <class T>
  REMAT_KERNEL Floats<N> load(const T* tensor) const {
    return load_floats<N>(tensor + at);
  }
  // Stores value(0), ..., value(N - 1).
  template <class T, class Value>
  REMAT_KERNEL void store(T* tensor, Value value) const {
    Pack<T, N> pack;
    REMAT_UNROLL
    for (int i = 0; i < N; ++i) pack[i] = narrow<T>(value(i));
    store_pack(tensor + at, pack);
  }
};

// Calls use(run, load(run)) for this thread's runs of the `columns` elements from `begin`: whole packs, and single
// elements at the two ends. Several loads are under way at once.
template <int kWidth, class Threads = Team, class Load, class Use>
REMAT_KERNEL void walk_row(int64_t begin, int64_t columns, Load load, Use use) {
  const int64_t end = begin + columns;
  const int64_t packed_begin = lesser(ceil_div(begin, kWidth) * kWidth, end);
  const int64_t packed_end = greater(end / kWidth * kWidth, packed_begin);
  const int64_t step = int64_t{Threads::size()} * kWidth;
  int64_t at = packed_begin + int64_t{Threads::lane()} * kWidth;
  for (; at + (kLoadsInFlight - 1) * step < packed_end; at += kLoadsInFlight * step) {
    Array<decltype(load(Run<kWidth>{})), kLoadsInFlight> loaded;
    REMAT_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) loaded[i] = load(Run<kWidth>{at + i * step});
    REMAT_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) use(Run<kWidth>{at + i * step}, loaded[i]);
  }
  for (; at < packed_end; at += step) use(Run<kWidth>{at}, load(Run<kWidth>{at}));
  const int64_t head = packed_begin - begin;
  for (int64_t i = Threads::lane(); i < head + end - packed_end; i += Threads::size()) {
    const Run<1> run{i < head ? begin + i : packed_end + i - head};
    use(run, load(run));
  }
}

// For a pass that reads one tensor.
template <class Threads = Team, class T, class Use>
REMAT_KERNEL void walk_row(const T* tensor, int64_t begin, int64_t columns, Use use) {
  walk_row<kPackWidth<T>, Threads>(
      begin, columns, [&](auto run) { return run.load(tensor); }, use);
}

// For a pass that reads two: use(run, first's values, second's values).
template <class T, class Use>
REMAT_KERNEL void walk_row(const T* first, const T* second, int64_t begin, int64_t columns, Use use) {
  walk_row<kPackWidth<T>>(
      begin, columns,
      [&](auto run) {
        return Array<Floats<decltype(run)::kWidth>, 2>{{run.load(first), run.load(second)}};
      },
      [&](auto run, const auto& both) { use(run, both[0], both[1]); });
}

// term(0) + ... + term(N - 1).
template <int N, class Term>
REMAT_KERNEL float sum_over(Run<N> /*run*/, Term term) {
  float total = term(0);
  REMAT_UNROLL
  for (int i = 1; i < N; ++i) total += term(i);
  return total;
}

}  // namespace remat::internal
