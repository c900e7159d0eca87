#include <remat/ops/convolution/fold.h>

#include <remat/ops/kernel/divider.h>
#include <remat/ops/kernel/launch.h>

namespace remat::internal {
namespace {

// A folded pixel holds `stride_h` runs. Each is the kernel's width of one source row, then zeros up to `run`.
struct FoldShape {
  int height, width, channels;  // of the source
  int rows, columns;            // of the result
  int stride_h, stride_w, padding_h, padding_w, kernel_w;
  int run;
};

int64_t run_length(const Convolution& conv) {
  return static_cast<int64_t>(
      std::bit_ceil(static_cast<uint64_t>(std::max<int64_t>(conv.kernel.w * conv.in_channels, 16))));
}

template <class T>
struct FoldKernel {
  static constexpr int kWidth = kPackWidth<T>;
  FoldShape shape;
  PixelLocator locate;  // in packs
  Divider run;
  const T* source;
  T* folded;

  REMAT_KERNEL void operator()(int64_t pack) const {
    const Pixel pixel = locate(pack);
    const auto [part, in_run] = run.divide(pixel.channel * kWidth);
    const int y = pixel.y * shape.stride_h + static_cast<int>(part) - shape.padding_h;
    const int first = (pixel.x * shape.stride_w - shape.padding_w) * shape.channels + static_cast<int>(in_run);
    const int row_length = shape.width * shape.channels;
    const int end = y < 0 || y >= shape.height
                        ? 0
                        : lesser(row_length, first - static_cast<int>(in_run) + shape.kernel_w * shape.channels);
    const int64_t row = (pixel.image * shape.height + y) * row_length;
    Pack<T, kWidth> values;
    REMAT_UNROLL
    for (int i = 0; i < kWidth; ++i) values[i] = first + i >= 0 && first + i < end ? source[row + first + i] : T{};
    store_pack(folded + pack * kWidth, values);
  }
};

// Each source element gathers from the columns that copied it.
template <class T>
struct UnfoldKernel {
  FoldShape shape;
  PixelLocator locate;
  const T* folded;
  T* source;

  REMAT_KERNEL void operator()(int64_t index) const {
    const Pixel pixel = locate(index);
    const int y = pixel.y + shape.padding_h;
    const int x = pixel.x + shape.padding_w;
    const int64_t row = pixel.image * shape.rows + y / shape.stride_h;
    float total = 0;
    for (int column = lesser(x / shape.stride_w, shape.columns - 1);
         y / shape.stride_h < shape.rows && column >= 0 && x - column * shape.stride_w < shape.kernel_w; --column) {
      const int64_t run = (row * shape.columns + column) * shape.stride_h + y % shape.stride_h;
      total += widen(folded[run * shape.run + int64_t{x - column * shape.stride_w} * shape.channels + pixel.channel]);
    }
    source[index] = narrow<T>(total);
  }
};

class Fold final : public Op {
 public:
  Fold(const FoldShape& shape, bool backward) : shape_(shape), backward_(backward) {}
  const char* name() const override { return backward_ ? "conv2d_fold_backward" : "conv2d_fold"; }

  Specs outputs(std::span<const Spec> inputs) const override {
    const int64_t images = inputs[0].sizes[0];
    return {channels_last_spec(backward_
                                   ? Dims{images, shape_.channels, shape_.height, shape_.width}
                                   : Dims{images, int64_t{shape_.stride_h} * shape_.run, shape_.rows, shape_.columns},
                               inputs[0].dtype)};
  }

  void run(const Launch& launch) const override {
    const Operand& out = launch.outputs[0];
    visit_floating(out->dtype, [&](auto type) {
      using T = decltype(type);
      const T* in = launch.inputs[0].as<T>();
      if (backward_) {
        return for_each_index(launch, out->numel(), 4,
                              UnfoldKernel<T>{shape_, {shape_.height, shape_.width, shape_.channels}, in, out.as<T>()});
      }
      const PixelLocator locate{shape_.rows, shape_.columns, out->sizes[1] / kPackWidth<T>};
      for_each_index(launch, out->numel() / kPackWidth<T>, kPackWidth<T>,
                     FoldKernel<T>{shape_, locate, shape_.run, in, out.as<T>()});
    });
  }

 private:
  FoldShape shape_;
  bool backward_;
};

Tensor fold(const Convolution& conv, const Tensor& source, Extent2d outputs, Extent2d padding) {
  const auto small = [](int64_t value) { return static_cast<int>(value); };
  const FoldShape shape{small(source.size(2)),  small(source.size(3)),
                        small(source.size(1)),  small(outputs.h + (conv.kernel.h - 1) / conv.stride.h),
                        small(outputs.w),       small(conv.stride.h),
                        small(conv.stride.w),   small(padding.h),
                        small(padding.w),       small(conv.kernel.w),
                        small(run_length(conv))};
  Tensor folded = execute(std::make_shared<Fold>(shape, false), {source})[0];
  if (wants_gradient({source})) {
    attach_gradient(folded, "conv2d_fold", {source}, {}, [shape](const Backward& b) {
      return Tensors{execute(std::make_shared<Fold>(shape, true), {as_channels_last(b.grad, b.grad.dtype())})[0]};
    });
  }
  return folded;
}

}  // namespace

// The folded input is about as large as the output at most, so the step's peak hardly grows.
bool gains_from_folding(const Convolution& conv) {
  constexpr int64_t kFewChannels = 4;
  constexpr int64_t kLongestSide = 1 << 24;
  return !conv.is_3d && conv.in_channels <= kFewChannels && conv.groups == 1 &&
         conv.dilation.h * conv.dilation.w == 1 && conv.kernel.w > 1 &&
         conv.stride.h * run_length(conv) <= conv.out_channels && std::max(conv.input.h, conv.input.w) <= kLongestSide;
}

Tensor fold_input(const Convolution& conv, const Tensor& input) {
  return fold(conv, input, {conv.output.h, conv.output.w}, {conv.padding.h, conv.padding.w});
}
Tensor fold_weight(const Convolution& conv, const Tensor& weight) { return fold(conv, weight, {1, 1}, {0, 0}); }

}  // namespace remat::internal
