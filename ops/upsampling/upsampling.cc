// Resizing channels-last images. Backward gathers from the outputs that read a pixel, so it needs no atomics.
#include <remat/ops/common.h>
#include <remat/ops/kernel/divider.h>
#include <remat/ops/kernel/launch.h>

namespace remat {
namespace internal {
namespace {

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

template <class T, int N>
struct ResizeKernel {
  ResizeAxis rows, columns;
  PixelLocator locate;  // in what is written
  bool backward;
  const T* in;
  T* out;

  REMAT_KERNEL void operator()(int64_t pack) const {
    const Pixel pixel = locate(pack * N);
    const int height = backward ? rows.output : rows.input;
    const int width = backward ? columns.output : columns.input;
    Floats<N> total{};
    const T* image = in + pixel.image * height * width * locate.channels.value() + pixel.channel;
    const auto load = [&](int y, int x) {
      return load_pack<N>(image + (int64_t{y} * width + x) * locate.channels.value());
    };
    const auto add = [&](const Pack<T, N>& values, float share) {
      if (share == 0) return;  // an infinity stays where it is
      REMAT_UNROLL
      for (int i = 0; i < N; ++i) total[i] += share * widen(values[i]);
    };
    if (backward) {
      const int left = columns.first_reader(pixel.x);
      for (int y = rows.first_reader(pixel.y); y < height && rows.taps(y).low <= pixel.y; ++y) {
        for (int x = left; x < width && columns.taps(x).low <= pixel.x; ++x)
          add(load(y, x), rows.share(y, pixel.y) * columns.share(x, pixel.x));
      }
    } else {
      const ResizeAxis::Taps y = rows.taps(pixel.y);
      const ResizeAxis::Taps x = columns.taps(pixel.x);
      const Array<Pack<T, N>, 4> corners{
          {load(y.low, x.low), load(y.low, x.high), load(y.high, x.low), load(y.high, x.high)}};
      REMAT_UNROLL
      for (int corner = 0; corner < 4; ++corner) {
        add(corners[corner],
            (corner / 2 == 0 ? 1 - y.high_share : y.high_share) * (corner % 2 == 0 ? 1 - x.high_share : x.high_share));
      }
    }
    store_floats(out + pack * N, total);
  }
};

class Resize final : public Op {
 public:
  Resize(const ResizeAxis& rows, const ResizeAxis& columns, bool backward)
      : rows_(rows), columns_(columns), backward_(backward) {}
  const char* name() const override { return backward_ ? "upsample2d_backward" : "upsample2d"; }
  uint64_t variant() const override { return static_cast<uint64_t>(rows_.sampling); }

  Specs outputs(std::span<const Spec> inputs) const override {
    return {channels_last_spec({inputs[0].sizes[0], inputs[0].sizes[1], backward_ ? rows_.input : rows_.output,
                                backward_ ? columns_.input : columns_.output},
                               inputs[0].dtype)};
  }

  void run(const Launch& launch) const override {
    const Operand& out = launch.outputs[0];
    visit_channel_packs(out->dtype, out->sizes[1], [&](auto pack) {
      using T = typename decltype(pack)::Element;
      constexpr int kWidth = decltype(pack)::kWidth;
      for_each_index(launch, out->numel() / kWidth, int64_t{4} * kWidth,
                     ResizeKernel<T, kWidth>{rows_,
                                             columns_,
                                             {out->sizes[2], out->sizes[3], out->sizes[1]},
                                             backward_,
                                             launch.inputs[0].as<T>(),
                                             out.as<T>()});
    });
  }

 private:
  ResizeAxis rows_;
  ResizeAxis columns_;
  bool backward_;
};

Tensor resize(const char* op, const Tensor& input, const Dims& output_size, Sampling sampling,
              std::optional<double> scales_h, std::optional<double> scales_w) {
  constexpr int64_t kLargestSide = 1 << 24;
  require_floating(op, input);
  require(input.dim() == 4 && std::min(input.size(2), input.size(3)) > 0 &&
              std::max(input.size(2), input.size(3)) <= kLargestSide,
          op, ": needs an input [N, C, H, W] with H and W from 1 to 2^24, got ", input.sizes());
  const Extent2d output = extent_2d(op, "output_size", output_size, 1);
  const auto axis = [&](int64_t from, int64_t to, std::optional<double> factor) {
    require(!factor || 2 * *factor * static_cast<double>(from) >= static_cast<double>(to), op, ": a scale of ",
            factor.value_or(1), " does not go with sizes ", from, " and ", to);
    const int64_t ends = sampling == Sampling::kLinearOnCorners ? 1 : 0;
    const float ratio = to == ends ? 0 : static_cast<float>(from - ends) / static_cast<float>(to - ends);
    return ResizeAxis{static_cast<int>(from), static_cast<int>(to),
                      factor && ends == 0 ? static_cast<float>(1 / *factor) : ratio, sampling};
  };
  const ResizeAxis rows = axis(input.size(2), output.h, scales_h);
  const ResizeAxis columns = axis(input.size(3), output.w, scales_w);
  Tensor result = execute(std::make_shared<Resize>(rows, columns, false), {as_channels_last(input, input.dtype())})[0];
  if (wants_gradient({input})) {
    attach_gradient(result, op, {input}, {}, [=](const Backward& b) {
      return Tensors{
          execute(std::make_shared<Resize>(rows, columns, true), {as_channels_last(b.grad, b.grad.dtype())})[0]};
    });
  }
  return result;
}

}  // namespace
}  // namespace internal

using namespace internal;

Tensor upsample_nearest2d(const Tensor& input, const Dims& output_size, std::optional<double> scales_h,
                          std::optional<double> scales_w) {
  return resize("upsample_nearest2d", input, output_size, Sampling::kNearest, scales_h, scales_w);
}

Tensor upsample_bilinear2d(const Tensor& input, const Dims& output_size, bool align_corners,
                           std::optional<double> scales_h, std::optional<double> scales_w) {
  return resize("upsample_bilinear2d", input, output_size,
                align_corners ? Sampling::kLinearOnCorners : Sampling::kLinear, scales_h, scales_w);
}

}  // namespace remat
