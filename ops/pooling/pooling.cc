#include <remat/base/hash.h>
#include <remat/ops/common.h>
#include <remat/ops/pooling/average_kernels.h>
#include <remat/ops/pooling/max_kernels.h>

namespace remat {
namespace internal {
namespace {

// Forward takes the input; max pooling also gives the winners. Backward takes the gradient, and any winners.
class Pooling final : public Op {
 public:
  Pooling(const PoolShape& shape, bool maximum, bool backward)
      : shape_(shape), maximum_(maximum), backward_(backward) {}

  const char* name() const override {
    if (backward_) return maximum_ ? "max_pool2d_backward" : "avg_pool2d_backward";
    return maximum_ ? "max_pool2d" : "avg_pool2d";
  }
  uint64_t variant() const override { return mix(mix(0, shape_.rows.kernel), shape_.columns.kernel); }

  Specs outputs(std::span<const Spec> inputs) const override {
    const Dims sizes{inputs[0].sizes[0], shape_.channels, backward_ ? shape_.rows.input : shape_.rows.output,
                     backward_ ? shape_.columns.input : shape_.columns.output};
    Specs specs{channels_last_spec(sizes, inputs[0].dtype)};
    if (maximum_ && !backward_) specs.push_back(channels_last_spec(sizes, has_small_window() ? kUInt8 : kInt64));
    return specs;
  }

  void run(const Launch& launch) const override {
    visit_channel_packs(launch.inputs[0]->dtype, shape_.channels, [&](auto pack) {
      using T = typename decltype(pack)::Element;
      constexpr int kWidth = decltype(pack)::kWidth;
      if (!maximum_) return run_average<T, kWidth>(launch);
      if constexpr (kWidth > 1) {
        if (halves_with(2)) return run_halving<T, kWidth, 2>(launch);
        if (halves_with(3)) return run_halving<T, kWidth, 3>(launch);
      }
      has_small_window() ? run_maximum<T, kWidth, uint8_t>(launch) : run_maximum<T, 1, int64_t>(launch);
    });
  }

 private:
  bool has_small_window() const { return int64_t{shape_.rows.kernel} * shape_.columns.kernel <= 256; }

  bool halves_with(int side) const {
    const auto halves = [&](const PoolAxis& axis) {
      return axis.kernel == side && axis.stride == 2 && axis.dilation == 1;
    };
    return halves(shape_.rows) && halves(shape_.columns);
  }

  template <int N, class Kernel>
  static void for_each_pack(const Launch& launch, const Kernel& kernel) {
    for_each_index(launch, launch.outputs[0]->numel() / N, int64_t{4} * N, kernel);
  }

  template <class T, int N>
  void run_average(const Launch& launch) const {
    const T* in = launch.inputs[0].as<T>();
    T* out = launch.outputs[0].as<T>();
    const int64_t pixels = int64_t{shape_.rows.input} * shape_.columns.input;
    if (shape_.rows.kernel == 0 && shape_.rows.output == 1 && shape_.columns.output == 1) {
      const int64_t packs = launch.inputs[0]->sizes[0] * shape_.channels / N;
      if (!backward_)
        return for_each_index(launch, packs, pixels * N, GlobalPoolKernel<T, N>{shape_.channels, pixels, in, out});
      using Kernel = GlobalPoolBackwardKernel<T, N>;
      const int64_t groups = ceil_div(pixels, Kernel::kPixelsEach);
      return for_each_index(launch, packs * groups, Kernel::kPixelsEach * N,
                            Kernel{shape_.channels, groups, pixels, 1 / static_cast<float>(pixels), in, out});
    }
    backward_ ? for_each_pack<N>(launch, AvgPoolBackwardKernel<T, N>{shape_, in, out})
              : for_each_pack<N>(launch, AvgPoolKernel<T, N>{shape_, in, out});
  }

  template <class T, int N, class Winner>
  void run_maximum(const Launch& launch) const {
    const T* in = launch.inputs[0].as<T>();
    T* out = launch.outputs[0].as<T>();
    backward_
        ? for_each_pack<N>(launch, MaxPoolBackwardKernel<T, N, Winner>{shape_, in, launch.inputs[1].as<Winner>(), out})
        : for_each_pack<N>(launch, MaxPoolKernel<T, N, Winner>{shape_, in, out, launch.outputs[1].as<Winner>()});
  }

  template <class T, int N, int kSide>
  void run_halving(const Launch& launch) const {
    const T* in = launch.inputs[0].as<T>();
    T* out = launch.outputs[0].as<T>();
    if (!backward_) {
      return for_each_pack<N>(launch,
                              SquareMaxPoolKernel<T, N, kSide>{shape_, in, out, launch.outputs[1].as<uint8_t>()});
    }
    const int64_t high = ceil_div(shape_.rows.input + shape_.rows.padding, 2);
    const int64_t wide = ceil_div(shape_.columns.input + shape_.columns.padding, 2);
    for_each_index(launch, launch.outputs[0]->sizes[0] * high * wide * shape_.channels / N, int64_t{8} * N,
                   HalvingMaxPoolBackwardKernel<T, N, kSide>{
                       shape_, {high, wide, shape_.channels}, in, launch.inputs[1].as<uint8_t>(), out});
  }

  PoolShape shape_;
  bool maximum_;
  bool backward_;
};

void require_images(const char* op, const Tensor& input) {
  constexpr int64_t kLargestSide = 1 << 28;
  require_floating(op, input);
  require((input.dim() == 3 || input.dim() == 4) && std::min({input.size(-3), input.size(-2), input.size(-1)}) > 0 &&
              std::max(input.size(-2), input.size(-1)) <= kLargestSide,
          op, ": needs an input [N, C, H, W] or [C, H, W] with C, H and W above 0, got ", input.sizes());
}

PoolShape windowed(const char* op, const Tensor& input, const Dims& kernel_size, const Dims& strides,
                   const Dims& paddings, const Dims& dilations, bool ceil_mode) {
  require_images(op, input);
  const Extent2d kernel = extent_2d(op, "kernel_size", kernel_size, 1);
  const Extent2d stride = strides.empty() ? kernel : extent_2d(op, "stride", strides, 1);
  const Extent2d padding = extent_2d(op, "padding", paddings, 0);
  const Extent2d dilation = extent_2d(op, "dilation", dilations, 1);
  const auto axis = [&](int64_t size, int64_t Extent2d::*side) {
    require(2 * (padding.*side) <= kernel.*side, op, ": padding ", paddings, " is over half of kernel_size ",
            kernel_size);
    const int64_t room =
        size + 2 * (padding.*side) - (dilation.*side) * (kernel.*side - 1) - 1 + (ceil_mode ? stride.*side - 1 : 0);
    require(room >= 0, op, ": an input of shape ", input.sizes(), " is smaller than kernel_size ", kernel_size);
    int64_t output = room / (stride.*side) + 1;
    if ((output - 1) * (stride.*side) >= size + padding.*side) --output;  // the last window must start inside
    return PoolAxis{static_cast<int>(size),         static_cast<int>(output),        static_cast<int>(kernel.*side),
                    static_cast<int>(stride.*side), static_cast<int>(padding.*side), static_cast<int>(dilation.*side)};
  };
  return {input.size(-3), axis(input.size(-2), &Extent2d::h), axis(input.size(-1), &Extent2d::w), true};
}

Tensor pool(const Tensor& input, const PoolShape& shape, bool maximum) {
  if (input.dim() == 3) return pool(input.unsqueeze(0), shape, maximum).squeeze(0);
  const OpPtr op = std::make_shared<Pooling>(shape, maximum, false);
  const Results results = execute(op, {as_channels_last(input, input.dtype())});
  if (wants_gradient({input})) {
    attach_gradient(results[0], op->name(), {input}, {maximum ? results[1] : Tensor()}, [=](const Backward& b) {
      const Tensor grad = as_channels_last(b.grad, b.grad.dtype());
      return Tensors{execute(std::make_shared<Pooling>(shape, maximum, true), {grad, b.saved[0]})[0]};
    });
  }
  return results[0];
}

}  // namespace
}  // namespace internal

using namespace internal;

Tensor max_pool2d(const Tensor& input, const Dims& kernel_size, const Dims& stride, const Dims& padding,
                  const Dims& dilation, bool ceil_mode) {
  return pool(input, windowed("max_pool2d", input, kernel_size, stride, padding, dilation, ceil_mode), true);
}

Tensor avg_pool2d(const Tensor& input, const Dims& kernel_size, const Dims& stride, const Dims& padding, bool ceil_mode,
                  bool count_include_pad) {
  PoolShape shape = windowed("avg_pool2d", input, kernel_size, stride, padding, 1, ceil_mode);
  shape.counts_padding = count_include_pad;
  return pool(input, shape, false);
}

Tensor adaptive_avg_pool2d(const Tensor& input, const Dims& output_size) {
  require_images("adaptive_avg_pool2d", input);
  const Extent2d output = extent_2d("adaptive_avg_pool2d", "output_size", output_size, 1);
  const auto axis = [](int64_t from, int64_t to) {
    return PoolAxis{static_cast<int>(from), static_cast<int>(to), 0, 1, 0, 1};
  };
  return pool(input, {input.size(-3), axis(input.size(-2), output.h), axis(input.size(-1), output.w), true}, false);
}

}  // namespace remat
