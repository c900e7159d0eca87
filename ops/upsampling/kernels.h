// Resizing channels-last images. A call takes one pack of channels down a stretch of one column of the result, so that
// it blends each row across only once. Backward gathers from the outputs that read a pixel, so it needs no atomics.
#pragma once

#include <remat/ops/kernel/divider.h>
#include <remat/ops/kernel/launch.h>

namespace remat::internal {

enum class Sampling { kNearest, kLinear, kLinearOnCorners };

struct ResizeAxis {
  int input, output;
  float scale;  // input positions to an output position
  Sampling sampling;
  float inverse_scale = scale == 0 ? 0 : 1 / scale;

  // An output position blends two inputs.
  struct Taps {
    int low, high;
    float high_share;
  };

  REMAT_KERNEL Taps taps(int position) const {
    const auto at = static_cast<float>(position);
    const float source = sampling == Sampling::kLinear ? fmaxf(scale * (at + 0.5F) - 0.5F, 0) : scale * at;
    const int low = lesser(static_cast<int>(source), input - 1);
    const bool blends = sampling != Sampling::kNearest && low + 1 < input;
    return {low, blends ? low + 1 : low, blends ? source - static_cast<float>(low) : 0};
  }

  REMAT_KERNEL float share(int position, int source) const {
    const Taps read = taps(position);
    return source == read.low ? 1 - read.high_share : source == read.high ? read.high_share : 0;
  }

  // The first output position that reads `source` or a later input.
  REMAT_KERNEL int first_reader(int source) const {
    if (source == 0) return 0;
    const float before = static_cast<float>(source - 1) * inverse_scale;  // where the input before it lies
    int begin = static_cast<int>(fminf(fmaxf(before * 0.999999F - 1, 0), static_cast<float>(output)));
    while (begin < output && taps(begin).high < source) ++begin;
    return begin;
  }
};

// A share of 0 adds nothing, so that an infinity stays where it is.
template <class Values, int N>
REMAT_KERNEL void add_share(Floats<N>& total, const Values& values, float share) {
  if (share == 0) return;
  REMAT_UNROLL
  for (int i = 0; i < N; ++i) total[i] += share * widen(values[i]);
}

// The same. Blanking a pack takes few instructions, and the compiler cannot put off its load. Where the values
// are in registers already, the branch is quicker.
template <class T, int N>
REMAT_KERNEL void add_share_without_branch(Floats<N>& total, const Pack<T, N>& values, float share) {
  constexpr int kWords = (sizeof values + 3) / 4;
  Array<uint32_t, kWords> words{};
  memcpy(&words, &values, sizeof values);
  REMAT_UNROLL
  for (int i = 0; i < kWords; ++i) words[i] &= share == 0 ? 0U : ~0U;
  Pack<T, N> kept;
  memcpy(&kept, &words, sizeof kept);
  REMAT_UNROLL
  for (int i = 0; i < N; ++i) total[i] += share * widen(kept[i]);
}

template <class T>
struct ResizeOperands {
  static constexpr int kStretch = 16;  // rows

  ResizeAxis rows, columns;
  PixelLocator locate;  // in what is written, with a stretch for a row
  const T* in;
  T* out;

  REMAT_KERNEL int64_t at(const Pixel& place, int height, int width, int y, int x) const {
    return ((place.image * height + y) * width + x) * locate.channels.value() + place.channel;
  }
};

template <class T, int N>
struct ResizeKernel : ResizeOperands<T> {
  REMAT_KERNEL void operator()(int64_t pack) const {
    const ResizeAxis& rows = this->rows;
    const ResizeAxis& columns = this->columns;
    const Pixel place = this->locate(pack * N);
    const ResizeAxis::Taps x = columns.taps(place.x);
    const int64_t channels = this->locate.channels.value();
    const T* const column = this->in + this->at(place, rows.input, columns.input, 0, x.low);
    const auto blended_across = [&](int y) {
      const T* const left = column + y * channels * columns.input;
      const Array<Pack<T, N>, 2> both{{load_pack<N>(left), load_pack<N>(left + (x.high - x.low) * channels)}};
      Floats<N> blend{};
      add_share(blend, both[0], 1 - x.high_share);
      add_share(blend, both[1], x.high_share);
      return blend;
    };
    const int first = place.y * this->kStretch;
    T* written = this->out + this->at(place, rows.output, columns.output, first, place.x);
    ResizeAxis::Taps held{-1, -1, 0};
    Floats<N> low{};
    Floats<N> high{};
    for (int y = first; y < lesser(first + this->kStretch, rows.output); ++y, written += channels * columns.output) {
      const ResizeAxis::Taps taps = rows.taps(y);
      if (taps.low != held.low) low = taps.low == held.high ? high : blended_across(taps.low);
      if (taps.high != held.high) high = taps.high == taps.low ? low : blended_across(taps.high);
      held = taps;
      Floats<N> total{};
      add_share(total, low, 1 - taps.high_share);
      add_share(total, high, taps.high_share);
      store_floats(written, total);
    }
  }
};

template <class T, int N>
struct ResizeBackwardKernel : ResizeOperands<T> {
  static constexpr int kNear = 4;  // all the columns that read one, when the size is doubled

  REMAT_KERNEL void operator()(int64_t pack) const {
    const ResizeAxis& rows = this->rows;
    const ResizeAxis& columns = this->columns;
    const Pixel place = this->locate(pack * N);
    const int64_t channels = this->locate.channels.value();
    const int left = columns.first_reader(place.x);
    int right = left;
    while (right < columns.output && columns.taps(right).low <= place.x) ++right;
    Floats<kNear> shares;
    REMAT_UNROLL
    for (int i = 0; i < kNear; ++i) shares[i] = left + i < right ? columns.share(left + i, place.x) : 0;
    const int first = place.y * this->kStretch;
    const int64_t pitch = channels * columns.output;
    int y = rows.first_reader(first);
    int64_t row_at = this->at(place, rows.output, columns.output, y, 0);
    Array<const T*, kNear> near;
    REMAT_UNROLL
    for (int i = 0; i < kNear; ++i) near[i] = this->in + greater(lesser(left + i, right - 1), 0) * channels;
    const auto summed_across = [&] {
      // A column with no share is loaded all the same, since a branch would make each load wait for the last.
      Array<Pack<T, N>, kNear> loaded;
      REMAT_UNROLL
      for (int i = 0; i < kNear; ++i) loaded[i] = load_pack<N>(near[i] + row_at);
      Floats<N> sum{};
      REMAT_UNROLL
      for (int i = 0; i < kNear; ++i) add_share_without_branch(sum, loaded[i], shares[i]);
      for (int x = left + kNear; x < right; ++x)
        add_share(sum, load_pack<N>(this->in + row_at + x * channels), columns.share(x, place.x));
      return sum;
    };
    T* written = this->out + this->at(place, rows.input, columns.input, first, place.x);
    Floats<N> next{};  // what the row below has gathered so far
    for (int row = first; row < lesser(first + this->kStretch, rows.input);
         ++row, written += channels * columns.input) {
      Floats<N> total = next;
      next = {};
      for (; y < rows.output; ++y, row_at += pitch) {
        const ResizeAxis::Taps taps = rows.taps(y);
        if (taps.low > row) break;
        const Floats<N> sum = summed_across();
        add_share(total, sum, taps.low == row ? 1 - taps.high_share : taps.high_share);
        add_share(next, sum, taps.low == row ? taps.high_share : 0);
      }
      store_floats(written, total);
    }
  }
};

}  // namespace remat::internal
