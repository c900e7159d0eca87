#include <remat/ops/common.h>
#include <remat/ops/upsampling/kernels.h>

namespace remat {
namespace internal {
namespace {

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
      constexpr int64_t kStretch = ResizeOperands<T>::kStretch;
      const int64_t stretches = ceil_div(out->sizes[2], kStretch);
      const int64_t calls = out->numel() / out->sizes[2] * stretches / kWidth;
      const ResizeOperands<T> operands{
          rows_, columns_, {stretches, out->sizes[3], out->sizes[1]}, launch.inputs[0].as<T>(), out.as<T>()};
      backward_ ? for_each_index(launch, calls, 4 * kStretch * kWidth, ResizeBackwardKernel<T, kWidth>{operands})
                : for_each_index(launch, calls, 2 * kStretch * kWidth, ResizeKernel<T, kWidth>{operands});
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
