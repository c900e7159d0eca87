#pragma once

#include <remat/ops/common.h>

namespace remat::internal {

// Which of a convolution's three tensors an op computes from the other two.
enum class ConvPass { kForward, kInputGradient, kWeightGradient };

// All three tensors are channels-last and none is empty. An op's inputs are the two that it reads, in the order
// input, weight, output; then the addend.
struct Convolution {
  ConvPass pass;
  int64_t batch, in_channels, out_channels, groups;
  Extent2d input, kernel, output, stride, padding, dilation;
  bool tf32;
  bool has_addend = false;  // the result is added to a tensor like it; only if pointwise and on a GPU

  Dims input_sizes() const { return {batch, in_channels, input.h, input.w}; }
  Dims weight_sizes() const { return {out_channels, in_channels / groups, kernel.h, kernel.w}; }
  Dims output_sizes() const { return {batch, out_channels, output.h, output.w}; }
  Spec result_spec(DType dtype) const;
  // Each pixel's channels are multiplied by one matrix.
  bool is_pointwise() const;
  const char* name() const;
  // Each holds everything that tells one problem from another; the text leaves out the precision.
  std::string describe() const;
  std::vector<int64_t> key() const;
};

struct ConvPointers {
  std::byte* input;
  std::byte* weight;
  std::byte* output;
};
ConvPointers conv_pointers(const Launch& launch, ConvPass pass);

struct ConvSettings {
  bool tuning = true;
  std::optional<size_t> workspace_limit;
  std::string cache;
};
ConvSettings conv_settings();

// The CPU's take float32.
Preparation prepare_cpu_convolution(const Problem& problem, const Convolution& conv);
void run_cpu_convolution(const Launch& launch, const Convolution& conv);
// The first call for a problem runs an op that searches for its engine.
Preparation choose_cuda_convolution(const Convolution& conv, TensorList inputs);
void run_cuda_convolution(const Launch& launch, const Convolution& conv);

}  // namespace remat::internal
