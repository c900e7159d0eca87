#pragma once

#include <remat/ops/kernel/strips.h>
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

// The mean of each whole image. A call takes one pack of channels through all its pixels.
template <class T, int N>
struct GlobalPoolKernel {
  Divider channels;
  int64_t pixels;
  bool backward;
  const T* in;
  T* out;

  REMAT_KERNEL void operator()(int64_t pack) const {
    const auto [image, channel] = channels.divide(pack * N);
    const int64_t first = image * pixels * channels.value() + channel;
    Floats<N> values = backward ? load_floats<N>(in + pack * N) : Floats<N>{};
    if (!backward) {
      Strip{first, 0, 0, 0, 1, pixels}.walk(
          channels.value(), [&](int64_t at) { return load_pack<N>(in + at); },
          [&](int64_t /*at*/, const Pack<T, N>& pixel) {
            REMAT_UNROLL
            for (int i = 0; i < N; ++i) values[i] += widen(pixel[i]);
          });
    }
    REMAT_UNROLL
    for (int i = 0; i < N; ++i) values[i] *= 1 / static_cast<float>(pixels);
    if (!backward) return store_floats(out + pack * N, values);
    for (int64_t pixel = 0; pixel < pixels; ++pixel) store_floats(out + first + pixel * channels.value(), values);
  }
};

}  // namespace remat::internal
