#include <remat/nn/modules/conv_layers.h>

#include <remat/nn/modules/first_values.h>
#include <remat/ops/common.h>

namespace remat::nn {

template <size_t kDimensions, bool kTransposed>
ConvImpl<kDimensions, kTransposed>::ConvImpl(int64_t in_channels, int64_t out_channels, const Dims& kernel_size,
                                             const ConvOptions& options)
    : Module(internal::concat(kTransposed ? "ConvTranspose" : "Conv", kDimensions, "d")), options(options) {
  using namespace internal;
  require(options.groups > 0 && in_channels % options.groups == 0 && out_channels % options.groups == 0, name(), ": ",
          in_channels, " and ", out_channels, " channels do not divide into ", options.groups, " groups");
  const Dims filter = with_inserted(per_dimension(name().c_str(), "kernel_size", kernel_size, kDimensions, 1), 0,
                                    (kTransposed ? out_channels : in_channels) / options.groups);
  const int64_t fan_in = contiguous_spec(filter, kFloat32).numel();
  const Tensor values = uniform_for_fan_in(with_inserted(filter, 0, kTransposed ? in_channels : out_channels), fan_in);
  bind_parameter("weight", weight, as_channels_last(values, values.dtype()));
  bind_parameter("bias", bias, options.bias ? uniform_for_fan_in(out_channels, fan_in) : Tensor());
}

template <size_t kDimensions, bool kTransposed>
Tensor ConvImpl<kDimensions, kTransposed>::forward(const Tensor& input) {
  const auto convolve = [&] {
    if constexpr (kTransposed) {
      return (kDimensions == 2 ? conv_transpose2d : conv_transpose3d)(input, weight, bias, options.stride,
                                                                      options.padding, options.output_padding,
                                                                      options.groups, options.dilation);
    }
    return (kDimensions == 1 ? conv1d
            : kDimensions == 2
                ? conv2d
                : conv3d)(input, weight, bias, options.stride, options.padding, options.dilation, options.groups);
  };
  return scoped(convolve, input);
}

template class ConvImpl<1, false>;
template class ConvImpl<2, false>;
template class ConvImpl<3, false>;
template class ConvImpl<2, true>;
template class ConvImpl<3, true>;

}  // namespace remat::nn
