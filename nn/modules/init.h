// Each function overwrites a tensor without recording a gradient, and returns it. Names and defaults are libtorch's,
// and trunc_normal_'s are PyTorch's.
#pragma once

#include <remat/runtime/tensor/tensor.h>

#include <cstdint>

namespace remat::nn::init {

enum FanModeType : uint8_t { kFanIn, kFanOut };
enum NonlinearityType : uint8_t {
  kLinear,
  kConv1D,
  kConv2D,
  kConv3D,
  kConvTranspose1D,
  kConvTranspose2D,
  kConvTranspose3D,
  kSigmoid,
  kTanh,
  kReLU,
  kLeakyReLU,
};

// `param` is a leaky ReLU's slope.
double calculate_gain(NonlinearityType nonlinearity, double param = 0.01);

Tensor constant_(const Tensor& tensor, const Scalar& value);
inline Tensor zeros_(const Tensor& tensor) { return constant_(tensor, 0); }
inline Tensor ones_(const Tensor& tensor) { return constant_(tensor, 1); }
Tensor eye_(const Tensor& matrix);
// The convolution weight that passes its input's channels through.
Tensor dirac_(const Tensor& tensor);

Tensor uniform_(const Tensor& tensor, double low = 0, double high = 1);
Tensor normal_(const Tensor& tensor, double mean = 0, double std = 1);
Tensor xavier_uniform_(const Tensor& tensor, double gain = 1);
Tensor xavier_normal_(const Tensor& tensor, double gain = 1);
Tensor kaiming_uniform_(const Tensor& tensor, double a = 0, FanModeType mode = kFanIn,
                        NonlinearityType nonlinearity = kLeakyReLU);
Tensor kaiming_normal_(const Tensor& tensor, double a = 0, FanModeType mode = kFanIn,
                       NonlinearityType nonlinearity = kLeakyReLU);

// These three work on the host, so each gives the same values on every device.
Tensor trunc_normal_(const Tensor& tensor, double mean = 0, double std = 1, double a = -2, double b = 2);
Tensor orthogonal_(const Tensor& tensor, double gain = 1);
// `sparsity` is the share of zeros in each column.
Tensor sparse_(const Tensor& matrix, double sparsity, double std = 0.01);

}  // namespace remat::nn::init
