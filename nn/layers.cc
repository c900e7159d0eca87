#include <remat/nn/layers.h>

#include <remat/ops/batch_norm/batch_norm.h>
#include <remat/ops/common.h>

#include <cmath>

namespace remat::nn {
namespace {

Tensor uniform_for_fan_in(const Dims& sizes, int64_t fan_in) {
  const double bound = fan_in == 0 ? 0 : 1 / std::sqrt(static_cast<double>(fan_in));
  return zeros(sizes).uniform_(-bound, bound);
}

}  // namespace

LinearImpl::LinearImpl(int64_t in_features, int64_t out_features, const LinearOptions& options)
    : weight(register_parameter("weight", uniform_for_fan_in({out_features, in_features}, in_features))) {
  if (options.bias) bias = register_parameter("bias", uniform_for_fan_in(out_features, in_features));
}

Conv2dImpl::Conv2dImpl(int64_t in_channels, int64_t out_channels, const Dims& kernel_size, const Conv2dOptions& options)
    : options(options) {
  internal::require(options.groups > 0 && in_channels % options.groups == 0 && out_channels % options.groups == 0,
                    "Conv2d: ", in_channels, " and ", out_channels, " channels do not divide into ", options.groups,
                    " groups");
  const internal::Extent2d kernel = internal::extent_2d("Conv2d", "kernel_size", kernel_size, 1);
  const Dims sizes{out_channels, in_channels / options.groups, kernel.h, kernel.w};
  const int64_t fan_in = sizes[1] * kernel.h * kernel.w;
  weight = register_parameter("weight", uniform_for_fan_in(sizes, fan_in).contiguous(MemoryFormat::ChannelsLast));
  if (options.bias) bias = register_parameter("bias", uniform_for_fan_in(out_channels, fan_in));
}

Tensor Conv2dImpl::forward(const Tensor& input) {
  return conv2d(input, weight, bias, options.stride, options.padding, options.dilation, options.groups);
}

BatchNorm2dImpl::BatchNorm2dImpl(int64_t num_features, const BatchNormOptions& options) : options(options) {
  if (options.affine) {
    weight = register_parameter("weight", ones(num_features));
    bias = register_parameter("bias", zeros(num_features));
  }
  if (options.track_running_stats) {
    running_mean = register_buffer("running_mean", zeros(num_features));
    running_var = register_buffer("running_var", ones(num_features));
    num_batches_tracked = register_buffer("num_batches_tracked", zeros({}, {.dtype = kInt64}));
  }
}

Tensor BatchNorm2dImpl::normalize(const Tensor& input, const Tensor& residual, bool relu) const {
  return internal::run_batch_norm({input, residual, weight, bias, running_mean, running_var, num_batches_tracked,
                                   is_training() || !running_mean.defined(), options.momentum, options.eps, relu});
}

ReLU::ReLU() : Functional([](const Tensor& input) { return input.relu(); }) {}

Flatten::Flatten() : Functional([](const Tensor& input) { return input.flatten(1); }) {}

MaxPool2d::MaxPool2d(const Dims& kernel_size, const PoolOptions& options)
    : Functional([=](const Tensor& input) {
        return max_pool2d(input, kernel_size, options.stride, options.padding, 1, options.ceil_mode);
      }) {}

AvgPool2d::AvgPool2d(const Dims& kernel_size, const PoolOptions& options)
    : Functional([=](const Tensor& input) {
        return avg_pool2d(input, kernel_size, options.stride, options.padding, options.ceil_mode);
      }) {}

AdaptiveAvgPool2d::AdaptiveAvgPool2d(const Dims& output_size)
    : Functional([=](const Tensor& input) { return adaptive_avg_pool2d(input, output_size); }) {}

Tensor SequentialImpl::forward(const Tensor& input) {
  Tensor current = input;
  for (const auto& step : steps_) current = step(current);
  return current;
}

}  // namespace remat::nn
