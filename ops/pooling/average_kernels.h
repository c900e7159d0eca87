#pragma once

#include <remat/ops/pooling/shape.h>

namespace remat::internal {

template <class T, int N>
struct AvgPoolKernel {
  PoolShape shape;
  const T* in;
  T* out;

  REMAT_KERNEL void operator()(int64_t pack) const {
    const Pixel place = shape.output_pixel(pack * N);
    const Range high = shape.rows.clipped(shape.rows.span(place.y));
    const Range wide = shape.columns.clipped(shape.columns.span(place.x));
    Array<float, N> total{};
    for (int y = high.begin; y < high.end; ++y) {
      for (int x = wide.begin; x < wide.end; ++x) {
        const Pack<T, N> values = load_pack<N>(in + shape.input_at(place, y, x));
        REMAT_UNROLL
        for (int i = 0; i < N; ++i) total[i] += widen(values[i]);
      }
    }
    const float share = 1 / shape.divisor(place.y, place.x);
    REMAT_UNROLL
    for (int i = 0; i < N; ++i) total[i] *= share;
    store_floats(out + pack * N, total);
  }
};

template <class T, int N>
struct AvgPoolBackwardKernel {
  PoolShape shape;
  const T* grad;
  T* out;

  REMAT_KERNEL void operator()(int64_t pack) const {
    const Pixel place = shape.input_pixel(pack * N);
    const Range high = shape.rows.covering(place.y);
    const Range wide = shape.columns.covering(place.x);
    Array<float, N> total{};
    for (int y = high.begin; y < high.end; ++y) {
      for (int x = wide.begin; x < wide.end; ++x) {
        const Pack<T, N> grads = load_pack<N>(grad + shape.output_at(place, y, x));
        const float share = 1 / shape.divisor(y, x);
        REMAT_UNROLL
        for (int i = 0; i < N; ++i) total[i] += widen(grads[i]) * share;
      }
    }
    store_floats(out + pack * N, total);
  }
};

}  // namespace remat::internal
