#pragma once

#include <remat/ops/common.h>

namespace remat::internal {

// Which of a convolution's three tensors an op computes from the other two.
enum class ConvPass { kForward, kInputGradient, kWeightGradient };

// A depth, a height and a width. A convolution of images has a depth of 1.
struct Extent3d {
  int64_t d, h, w;

  int64_t volume() const { return d * h * w; }
  friend bool operator==(const Extent3d&, const Extent3d&) = default;
};

// All three tensors are channels-last and none is empty. An op's inputs are the two that it reads, in the order
// input, weight, output; then the addend.
struct Convolution {
  ConvPass pass;
  bool is_3d;
  int64_t batch, in_channels, out_channels, groups;
  Extent3d input, kernel, output, stride, padding, dilation;
  bool tf32;
  bool has_addend = false;  // the result is added to a tensor like it; only if pointwise and on a GPU

  // Without the depth, unless it has one.
  Dims spatial(const Extent3d& extent) const {
    return is_3d ? Dims{extent.d, extent.h, extent.w} : Dims{extent.h, extent.w};
  }
  Dims sizes(int64_t first, int64_t second, const Extent3d& extent) const {
    return with_inserted(with_inserted(spatial(extent), 0, second), 0, first);
  }
  Dims input_sizes() const { return sizes(batch, in_channels, input); }
  Dims weight_sizes() const { return sizes(out_channels, in_channels / groups, kernel); }
  Dims output_sizes() const { return sizes(batch, out_channels, output); }
  Spec result_spec(DType dtype) const;
  // Each pixel's channels are multiplied by one matrix.
  bool is_pointwise() const;
  const char* name() const;
  // Each holds everything that tells one problem from another; the text leaves out the precision.
  std::string describe() const;
  std::vector<int64_t> key() const;
};

// Runs one pass, and records no gradient.
Tensor convolve(Convolution conv, ConvPass pass, const Tensor& first, const Tensor& second, const Tensor& addend = {});

struct ConvPointers {
  std::byte* input;
  std::byte* weight;
  std::byte* output;
};
ConvPointers conv_pointers(const Launch& launch, ConvPass pass);

struct ConvSettings {
  bool tuning = true;
  std::optional<size_t> workspace_limit;
};
ConvSettings conv_settings();

// The CPU's take float32.
Preparation prepare_cpu_convolution(const Problem& problem, const Convolution& conv);
void run_cpu_convolution(const Launch& launch, const Convolution& conv);
// The first call for a problem runs an op that searches for its algorithm.
Preparation choose_cuda_convolution(const Convolution& conv, TensorList inputs);
void run_cuda_convolution(const Launch& launch, const Convolution& conv);

}  // namespace remat::internal
