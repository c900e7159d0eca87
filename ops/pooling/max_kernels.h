#pragma once

#include <remat/ops/pooling/shape.h>

namespace remat::internal {

// A winner is its place in the window. The first of equals wins, and NaN beats every number.
template <int N>
struct Contest {
  Floats<N> best;
  Array<int, N> winner;

  template <class T>
  REMAT_KERNEL void enter(int tap, const Pack<T, N>& values, bool is_first) {
    REMAT_UNROLL
    for (int i = 0; i < N; ++i) {
      const float value = widen(values[i]);
      const bool wins = (int{is_first} | int{value > best[i]} | int{is_nan(value)}) != 0;  // with no branch
      best[i] = wins ? value : best[i];
      winner[i] = wins ? tap : winner[i];
    }
  }

  template <class T, class Winner>
  REMAT_KERNEL void store(T* out, Winner* winners) const {
    store_floats(out, best);
    Pack<Winner, N> places;
    REMAT_UNROLL
    for (int i = 0; i < N; ++i) places[i] = static_cast<Winner>(winner[i]);
    store_pack(winners, places);
  }
};

template <class T, int N, class Winner>
struct MaxPoolKernel {
  PoolShape shape;
  const T* in;
  T* out;
  Winner* winners;

  REMAT_KERNEL void operator()(int64_t pack) const {
    const Pixel place = shape.output_pixel(pack * N);
    Contest<N> contest{};
    REMAT_UNROLL
    for (int i = 0; i < N; ++i) contest.best[i] = -INFINITY;
    bool is_first = true;
    for (int r = 0; r < shape.rows.kernel; ++r) {
      const int y = shape.rows.origin(place.y) + r * shape.rows.dilation;
      for (int s = 0; s < shape.columns.kernel; ++s) {
        const int x = shape.columns.origin(place.x) + s * shape.columns.dilation;
        if (!shape.has_input(y, x)) continue;
        contest.enter(r * shape.columns.kernel + s, load_pack<N>(in + shape.input_at(place, y, x)), is_first);
        is_first = false;
      }
    }
    contest.store(out + pack * N, winners + pack * N);
  }
};

// For a square, undilated window. A tap in the padding repeats the nearest real one, so nothing branches.
template <class T, int N, int kSide>
struct SquareMaxPoolKernel {
  PoolShape shape;
  const T* in;
  T* out;
  uint8_t* winners;

  REMAT_KERNEL void operator()(int64_t pack) const {
    const Pixel place = shape.output_pixel(pack * N);
    const int top = shape.rows.origin(place.y);
    const int left = shape.columns.origin(place.x);
    Contest<N> contest{};
    REMAT_UNROLL
    for (int tap = 0; tap < kSide * kSide; ++tap) {
      const int y = lesser(greater(top + tap / kSide, 0), shape.rows.input - 1);
      const int x = lesser(greater(left + tap % kSide, 0), shape.columns.input - 1);
      const T* row = in + shape.input_at(place, y, 0);
      contest.enter((y - top) * kSide + x - left, load_pack<N>(row + x * shape.channels), tap == 0);
    }
    contest.store(out + pack * N, winners + pack * N);
  }
};

template <class T, int N, class Winner>
struct MaxPoolBackwardKernel {
  PoolShape shape;
  const T* grad;
  const Winner* winners;
  T* out;

  // The place along one axis of a window at which `position` lies; negative if it falls between dilated taps.
  REMAT_KERNEL static int tap(const PoolAxis& axis, int window, int position) {
    const int distance = position - axis.origin(window);
    return axis.dilation == 1 ? distance : distance % axis.dilation == 0 ? distance / axis.dilation : -1;
  }

  REMAT_KERNEL void operator()(int64_t pack) const {
    const Pixel place = shape.input_pixel(pack * N);
    Array<float, N> total{};
    shape.for_each_window_over(place, [&](int y, int x) {
      const int r = tap(shape.rows, y, place.y);
      const int s = tap(shape.columns, x, place.x);
      if (r < 0 || s < 0) return;
      const Pack<Winner, N> places = load_pack<N>(winners + shape.output_at(place, y, x));
      const Pack<T, N> grads = load_pack<N>(grad + shape.output_at(place, y, x));
      REMAT_UNROLL
      for (int i = 0; i < N; ++i) total[i] += places[i] == r * shape.columns.kernel + s ? widen(grads[i]) : 0.F;
    });
    store_floats(out + pack * N, total);
  }
};

// With a stride of 2 and a square window of 2 or 3, a square of four inputs lies under the same four windows at most.
// One call takes such a square, in padded coordinates.
template <class T, int N, int kSide>
struct HalvingMaxPoolBackwardKernel {
  PoolShape shape;
  PixelLocator locate_square;
  const T* grad;
  const uint8_t* winners;
  T* out;

  REMAT_KERNEL void operator()(int64_t pack) const {
    constexpr int kWindows = kSide - 1;  // along each axis, counting back from the square's own
    const Pixel square = locate_square(pack * N);
    Array<Pack<uint8_t, N>, kWindows * kWindows> places;
    Array<Pack<T, N>, kWindows * kWindows> grads;
    Array<bool, kWindows * kWindows> exists;
    // The nearest window stands in for one that is not there, since a branch would make each load wait for the last.
    REMAT_UNROLL
    for (int window = 0; window < kWindows * kWindows; ++window) {
      const int y = square.y - window / kWindows;
      const int x = square.x - window % kWindows;
      exists[window] = y >= 0 && y < shape.rows.output && x >= 0 && x < shape.columns.output;
      const int64_t at = shape.output_at(square, lesser(greater(y, 0), shape.rows.output - 1),
                                         lesser(greater(x, 0), shape.columns.output - 1));
      places[window] = load_pack<N>(winners + at);
      grads[window] = load_pack<N>(grad + at);
    }
    REMAT_UNROLL
    for (int corner = 0; corner < 4; ++corner) {
      Floats<N> total{};
      REMAT_UNROLL
      for (int window = 0; window < kWindows * kWindows; ++window) {
        const int r = corner / 2 + 2 * (window / kWindows);
        const int s = corner % 2 + 2 * (window % kWindows);
        if (r >= kSide || s >= kSide) continue;
        const int tap = exists[window] ? r * kSide + s : -1;
        REMAT_UNROLL
        for (int i = 0; i < N; ++i) {
          if (places[window][i] == tap) total[i] += widen(grads[window][i]);
        }
      }
      const int y = shape.rows.origin(square.y) + corner / 2;
      const int x = shape.columns.origin(square.x) + corner % 2;
      if (shape.has_input(y, x)) store_floats(out + shape.input_at(square, y, x), total);
    }
  }
};

}  // namespace remat::internal
