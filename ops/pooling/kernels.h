// Pooling over channels-last tensors, one pack of channels of one pixel for each call. Backward gathers from the
// windows that cover a pixel, so it needs no atomics.
#pragma once

#include <remat/ops/kernel/launch.h>

namespace remat::internal {

struct Range {
  int begin;
  int end;
};

// The windows along the height or the width. With a kernel of 0 they are adaptive: they share the input evenly.
struct PoolAxis {
  int input, output, kernel, stride, padding, dilation;

  REMAT_KERNEL int origin(int window) const { return window * stride - padding; }

  // The input positions that an undilated window spans, padding included.
  REMAT_KERNEL Range span(int window) const {
    if (kernel == 0) {
      return {static_cast<int>(int64_t{window} * input / output),
              static_cast<int>(ceil_div(int64_t{window + 1} * input, output))};
    }
    return {origin(window), lesser(origin(window) + kernel, input + padding)};
  }

  REMAT_KERNEL Range clipped(Range range) const { return {greater(range.begin, 0), lesser(range.end, input)}; }

  // The windows that reach an input position.
  REMAT_KERNEL Range covering(int position) const {
    if (kernel == 0) {
      return {static_cast<int>(int64_t{position} * output / input),
              static_cast<int>(ceil_div(int64_t{position + 1} * output, input))};
    }
    const int beyond = position + padding - (kernel - 1) * dilation;
    return {beyond <= 0 ? 0 : (beyond + stride - 1) / stride, lesser((position + padding) / stride + 1, output)};
  }
};

struct PoolShape {
  int64_t channels;
  PoolAxis rows, columns;
  bool counts_padding;

  struct Place {
    int64_t image;
    int y, x;
    int64_t channel;
  };

  // Where the element at `offset` lies, in an image of this height and width.
  REMAT_KERNEL Place locate(int64_t offset, int height, int width) const {
    const int64_t pixel = offset / channels;
    const int64_t row = pixel / width;
    const int64_t image = row / height;
    return {image, static_cast<int>(row - image * height), static_cast<int>(pixel - row * width),
            offset - pixel * channels};
  }
  REMAT_KERNEL int64_t input_at(const Place& place, int y, int x) const {
    return ((place.image * rows.input + y) * columns.input + x) * channels + place.channel;
  }
  REMAT_KERNEL int64_t output_at(const Place& place, int y, int x) const {
    return ((place.image * rows.output + y) * columns.output + x) * channels + place.channel;
  }

  REMAT_KERNEL float divisor(int y, int x) const {
    const Range high = counts_padding ? rows.span(y) : rows.clipped(rows.span(y));
    const Range wide = counts_padding ? columns.span(x) : columns.clipped(columns.span(x));
    return static_cast<float>(high.end - high.begin) * static_cast<float>(wide.end - wide.begin);
  }
};

template <class T, int N>
REMAT_KERNEL void store_floats(T* at, const Array<float, N>& values) {
  Pack<T, N> pack;
  REMAT_UNROLL
  for (int i = 0; i < N; ++i) pack[i] = narrow<T>(values[i]);
  store_pack(at, pack);
}

// A winner is its place in the window. The first of equals wins, and NaN beats every number.
template <class T, int N, class Winner>
struct MaxPoolKernel {
  PoolShape shape;
  const T* in;
  T* out;
  Winner* winners;

  REMAT_KERNEL void operator()(int64_t pack) const {
    const PoolShape::Place place = shape.locate(pack * N, shape.rows.output, shape.columns.output);
    Array<float, N> best;
    Array<int, N> winner{};
    REMAT_UNROLL
    for (int i = 0; i < N; ++i) best[i] = -INFINITY;
    bool first = true;
    for (int r = 0; r < shape.rows.kernel; ++r) {
      const int y = shape.rows.origin(place.y) + r * shape.rows.dilation;
      for (int s = 0; s < shape.columns.kernel; ++s) {
        const int x = shape.columns.origin(place.x) + s * shape.columns.dilation;
        if (y < 0 || y >= shape.rows.input || x < 0 || x >= shape.columns.input) continue;
        const Pack<T, N> values = load_pack<N>(in + shape.input_at(place, y, x));
        REMAT_UNROLL
        for (int i = 0; i < N; ++i) {
          const float value = widen(values[i]);
          const bool wins = first || value > best[i] || is_nan(value);
          best[i] = wins ? value : best[i];
          winner[i] = wins ? r * shape.columns.kernel + s : winner[i];
        }
        first = false;
      }
    }
    store_floats(out + pack * N, best);
    Pack<Winner, N> places;
    REMAT_UNROLL
    for (int i = 0; i < N; ++i) places[i] = static_cast<Winner>(winner[i]);
    store_pack(winners + pack * N, places);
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
    const PoolShape::Place place = shape.locate(pack * N, shape.rows.input, shape.columns.input);
    const Range high = shape.rows.covering(place.y);
    const Range wide = shape.columns.covering(place.x);
    Array<float, N> total{};
    for (int y = high.begin; y < high.end; ++y) {
      for (int x = wide.begin; x < wide.end; ++x) {
        const int r = tap(shape.rows, y, place.y);
        const int s = tap(shape.columns, x, place.x);
        if (r < 0 || s < 0) continue;
        const Pack<Winner, N> places = load_pack<N>(winners + shape.output_at(place, y, x));
        const Pack<T, N> grads = load_pack<N>(grad + shape.output_at(place, y, x));
        REMAT_UNROLL
        for (int i = 0; i < N; ++i) total[i] += places[i] == r * shape.columns.kernel + s ? widen(grads[i]) : 0.F;
      }
    }
    store_floats(out + pack * N, total);
  }
};

template <class T, int N>
struct AvgPoolKernel {
  PoolShape shape;
  const T* in;
  T* out;

  REMAT_KERNEL void operator()(int64_t pack) const {
    const PoolShape::Place place = shape.locate(pack * N, shape.rows.output, shape.columns.output);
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
    const PoolShape::Place place = shape.locate(pack * N, shape.rows.input, shape.columns.input);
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
