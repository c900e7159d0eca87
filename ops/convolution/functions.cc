// The convolutions that users call. A transposed one is the input gradient of an ordinary one.
#include <remat/ops/convolution/convolution.h>
#include <remat/ops/convolution/fold.h>

namespace remat {
namespace internal {
namespace {

struct ConvCall {
  const char* name;
  size_t spatial;  // dimensions
  Dims stride, padding, dilation;
  int64_t groups;
  std::optional<Dims> output_padding{};  // if it is transposed

  // The last `spatial` of the values, after `missing` for each dimension that it lacks.
  Extent3d extent(Dims values, int64_t missing) const {
    while (values.size() > spatial) values = without(values, 0);
    while (values.size() < 3) values = with_inserted(values, 0, missing);
    return {values[0], values[1], values[2]};
  }
  Extent3d argument(const char* argument_name, const Dims& values, int64_t least) const {
    return extent(per_dimension(name, argument_name, values, spatial, least), least);
  }
};

Convolution describe(const ConvCall& call, const Tensor& input, const Tensor& weight) {
  const bool transposed = call.output_padding.has_value();
  require(input.sizes().size() == call.spatial + 2 && weight.dim() == input.dim() && weight.numel() > 0, call.name,
          ": needs an input [N, C, ",
          call.spatial == 1   ? "L"
          : call.spatial == 2 ? "H, W"
                              : "D, H, W",
          "] and a weight ", transposed ? "[C, K / groups, ...]" : "[K, C / groups, ...]", ", got ", input.sizes(),
          " and ", weight.sizes());
  const int64_t groups = call.groups;
  require(groups > 0 && weight.size(0) % groups == 0 &&
              input.size(1) == (transposed ? weight.size(0) : weight.size(1) * groups),
          call.name, ": an input of shape ", input.sizes(), " does not go with a weight of shape ", weight.sizes(),
          " in ", groups, groups == 1 ? " group" : " groups");
  const Extent3d given = call.extent(input.sizes(), 1);
  Convolution conv{.pass = ConvPass::kForward,
                   .is_3d = call.spatial == 3,
                   .batch = input.size(0),
                   .in_channels = weight.size(1) * groups,
                   .out_channels = weight.size(0),
                   .groups = groups,
                   .input = given,
                   .kernel = call.extent(weight.sizes(), 1),
                   .output = given,
                   .stride = call.argument("stride", call.stride, 1),
                   .padding = call.argument("padding", call.padding, 0),
                   .dilation = call.argument("dilation", call.dilation, 1),
                   .tf32 = allow_tf32()};
  const Extent3d extra = call.argument("output_padding", call.output_padding.value_or(0), 0);
  for (int64_t Extent3d::*side : {&Extent3d::d, &Extent3d::h, &Extent3d::w}) {
    const int64_t reach = conv.dilation.*side * (conv.kernel.*side - 1) + 1 - 2 * conv.padding.*side;
    require(extra.*side < conv.stride.*side, call.name, ": output_padding ", call.output_padding.value_or(0),
            " must be below the stride ", call.stride);
    if (transposed) conv.input.*side = (given.*side - 1) * conv.stride.*side + reach + extra.*side;
    require(given.*side > 0 && conv.input.*side >= std::max<int64_t>(reach, 1), call.name, ": an input of shape ",
            input.sizes(), " with padding ", call.padding, " is smaller than the kernel of a weight of shape ",
            weight.sizes());
    conv.output.*side = (conv.input.*side - reach) / conv.stride.*side + 1;
  }
  return conv;
}

Tensor apply_weights(const Convolution& conv, bool transposed, const Tensor& x, const Tensor& w, const Tensor& bias) {
  const bool uses_tensor_cores = x.dtype() != kFloat32 || conv.tf32;
  if (!transposed && uses_tensor_cores && gains_from_folding(conv))
    return conv2d(fold_input(conv, x), fold_weight(conv, w), bias);
  Tensor result =
      transposed ? convolve(conv, ConvPass::kInputGradient, w, x) : convolve(conv, ConvPass::kForward, x, w);
  const Dims per_channel = with_inserted(filled(x.sizes().size() - 2, 1), 0, result.size(1));
  if (bias.defined()) result.add_(bias.detach().view(per_channel));
  if (!wants_gradient({x, w, bias})) return result;
  attach_gradient(
      result, conv.name(), {x, w, bias}, {w.requires_grad() ? x : Tensor(), x.requires_grad() ? w : Tensor()},
      [conv, transposed, per_channel](const Backward& b) {
        const Tensor grad = as_channels_last(b.grad, b.grad.dtype());
        Tensors grads(3);
        if (b.needs(2)) grads[2] = sum_to(grad, per_channel).view(-1);
        if (b.needs(1))
          grads[1] =
              convolve(conv, ConvPass::kWeightGradient, transposed ? grad : b.saved[0], transposed ? b.saved[0] : grad);
        if (b.needs(0)) {
          const Tensor gathered = conv.is_pointwise() ? b.take_gathered(0) : Tensor();
          grads[0] = transposed ? convolve(conv, ConvPass::kForward, grad, b.saved[1], gathered)
                                : convolve(conv, ConvPass::kInputGradient, b.saved[1], grad, gathered);
        }
        return grads;
      });
  return result;
}

Tensor run_convolution(const ConvCall& call, const Tensor& input, const Tensor& weight, const Tensor& bias) {
  if (input.sizes().size() == call.spatial + 1)
    return run_convolution(call, input.unsqueeze(0), weight, bias).squeeze(0);
  require_same_device(call.name, {input, weight, bias});
  require_floating(call.name, input);
  require_floating(call.name, weight);
  if (!is_autocast_enabled()) require_same_dtype(call.name, input, {weight, bias});
  const Convolution conv = describe(call, input, weight);
  const bool transposed = call.output_padding.has_value();
  if (bias.defined()) {
    require(bias.sizes() == (transposed ? conv.in_channels : conv.out_channels), call.name, ": a bias of shape ",
            bias.sizes(), " does not go with a weight of shape ", weight.sizes());
  }

  const DType dtype = is_autocast_enabled() ? get_autocast_dtype() : input.dtype();
  const auto operand = [&](const Tensor& tensor) {
    return as_channels_last(call.spatial == 1 ? tensor.unsqueeze(2) : tensor, dtype);
  };
  const Tensor x = operand(input);
  const Tensor w = operand(weight);
  const Tensor result = apply_weights(conv, transposed, x, w, cast_if_defined(bias, dtype));
  return call.spatial == 1 ? result.squeeze(2) : result;
}

}  // namespace
}  // namespace internal

Tensor conv1d(const Tensor& input, const Tensor& weight, const Tensor& bias, const Dims& stride, const Dims& padding,
              const Dims& dilation, int64_t groups) {
  return internal::run_convolution({"conv1d", 1, stride, padding, dilation, groups}, input, weight, bias);
}

Tensor conv2d(const Tensor& input, const Tensor& weight, const Tensor& bias, const Dims& stride, const Dims& padding,
              const Dims& dilation, int64_t groups) {
  return internal::run_convolution({"conv2d", 2, stride, padding, dilation, groups}, input, weight, bias);
}

Tensor conv3d(const Tensor& input, const Tensor& weight, const Tensor& bias, const Dims& stride, const Dims& padding,
              const Dims& dilation, int64_t groups) {
  return internal::run_convolution({"conv3d", 3, stride, padding, dilation, groups}, input, weight, bias);
}

Tensor conv_transpose2d(const Tensor& input, const Tensor& weight, const Tensor& bias, const Dims& stride,
                        const Dims& padding, const Dims& output_padding, int64_t groups, const Dims& dilation) {
  return internal::run_convolution({"conv_transpose2d", 2, stride, padding, dilation, groups, output_padding}, input,
                                   weight, bias);
}

Tensor conv_transpose3d(const Tensor& input, const Tensor& weight, const Tensor& bias, const Dims& stride,
                        const Dims& padding, const Dims& output_padding, int64_t groups, const Dims& dilation) {
  return internal::run_convolution({"conv_transpose3d", 3, stride, padding, dilation, groups, output_padding}, input,
                                   weight, bias);
}

}  // namespace remat
