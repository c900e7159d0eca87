// Convolutions. Parameter names, defaults and initial distributions are PyTorch's.
#pragma once

#include <remat/nn/modules/module.h>

namespace remat::nn {

struct ConvOptions {
  Dims stride = 1;
  Dims padding = 0;
  Dims output_padding = 0;  // for a transposed convolution
  Dims dilation = 1;
  int64_t groups = 1;
  bool bias = true;
};
using Conv2dOptions = ConvOptions;

template <size_t kDimensions, bool kTransposed>
class ConvImpl : public Module {
 public:
  ConvImpl(int64_t in_channels, int64_t out_channels, const Dims& kernel_size, const ConvOptions& options = {});
  Tensor forward(const Tensor& input) override;

  ConvOptions options;
  Tensor weight, bias;
};

template <class Impl>
class ConvHolder : public ModuleHolder<Impl> {
 public:
  using ModuleHolder<Impl>::ModuleHolder;
  ConvHolder(int64_t in_channels, int64_t out_channels, const Dims& kernel_size, const ConvOptions& options = {})
      : ModuleHolder<Impl>(in_channels, out_channels, kernel_size, options) {}
};

using Conv1dImpl = ConvImpl<1, false>;
using Conv2dImpl = ConvImpl<2, false>;
using Conv3dImpl = ConvImpl<3, false>;
using ConvTranspose2dImpl = ConvImpl<2, true>;
using ConvTranspose3dImpl = ConvImpl<3, true>;
using Conv1d = ConvHolder<Conv1dImpl>;
using Conv2d = ConvHolder<Conv2dImpl>;
using Conv3d = ConvHolder<Conv3dImpl>;
using ConvTranspose2d = ConvHolder<ConvTranspose2dImpl>;
using ConvTranspose3d = ConvHolder<ConvTranspose3dImpl>;

}  // namespace remat::nn
