#include <remat/nn/norm_layers.h>

#include <remat/ops/batch_norm/batch_norm.h>
#include <remat/ops/common.h>

namespace remat::nn {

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
  const auto run = [&] {
    return internal::run_batch_norm({input, residual, weight, bias, running_mean, running_var, num_batches_tracked,
                                     is_training() || !running_mean.defined(), options.momentum, options.eps, relu});
  };
  return scoped(run, input, residual);
}

LayerNormImpl::LayerNormImpl(const Dims& normalized_shape, const LayerNormOptions& options)
    : normalized_shape(normalized_shape), options(options) {
  if (!options.elementwise_affine) return;
  weight = register_parameter("weight", ones(normalized_shape));
  if (options.bias) bias = register_parameter("bias", zeros(normalized_shape));
}

RMSNormImpl::RMSNormImpl(const Dims& normalized_shape, const RMSNormOptions& options)
    : normalized_shape(normalized_shape), options(options) {
  if (options.elementwise_affine) weight = register_parameter("weight", ones(normalized_shape));
}

GroupNormImpl::GroupNormImpl(int64_t num_groups, int64_t num_channels, const GroupNormOptions& options)
    : num_groups(num_groups), options(options) {
  internal::require(num_groups > 0 && num_channels % num_groups == 0, "GroupNorm: ", num_channels,
                    " channels do not divide into ", num_groups, " groups");
  if (!options.affine) return;
  weight = register_parameter("weight", ones(num_channels));
  bias = register_parameter("bias", zeros(num_channels));
}

}  // namespace remat::nn
