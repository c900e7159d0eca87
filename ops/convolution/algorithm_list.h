#pragma once

#include <remat/ops/convolution/cudnn_algorithms.h>

namespace remat::internal {

// A pointwise convolution is a matrix product, so cuBLASLt's algorithms come first in the list; then cuDNN's
// algorithms.
class AlgorithmList {
 public:
  static constexpr int64_t kGemmAlgorithms = 4;

  AlgorithmList(CudaBackend& backend, const Convolution& conv, DType dtype, size_t largest_workspace)
      : backend_(backend), conv_(conv), dtype_(dtype), largest_workspace_(largest_workspace) {}

  int64_t count() { return kGemmAlgorithms + (conv_.has_addend ? 0 : cudnn().count()); }

  std::optional<Algorithm> build(int64_t index) {
    if (index >= kGemmAlgorithms) return index < count() ? cudnn().build(index - kGemmAlgorithms) : std::nullopt;
    if (index < 0 || !conv_.is_pointwise()) return std::nullopt;
    if (gemms_.empty()) {
      const GemmProblem problem{
          .shape = as_gemm(), .dtype = dtype_, .options = {dtype_, conv_.tf32, false, conv_.has_addend}};
      gemms_ = suggest_gemms(backend_, problem, largest_workspace_, kGemmAlgorithms - 1);
      // One that needs no workspace is always on offer.
      for (Algorithm& lean : suggest_gemms(backend_, problem, 0, 1)) gemms_.push_back(std::move(lean));
    }
    return index < std::ssize(gemms_) ? std::optional(gemms_[static_cast<size_t>(index)]) : std::nullopt;
  }

 private:
  CudnnAlgorithms& cudnn() { return cudnn_ ? *cudnn_ : cudnn_.emplace(backend_, conv_, dtype_); }

  GemmShape as_gemm() const {
    const int64_t pixels = conv_.batch * conv_.output.volume();
    const int64_t in = conv_.in_channels;
    const int64_t out = conv_.out_channels;
    if (conv_.pass == ConvPass::kForward) return {1, pixels, out, in, {false, in}, {true, in}};
    if (conv_.pass == ConvPass::kInputGradient) return {1, pixels, in, out, {false, out}, {false, in}};
    return {1, out, in, pixels, {true, out}, {false, in}};
  }

  CudaBackend& backend_;
  const Convolution& conv_;
  DType dtype_;
  size_t largest_workspace_;
  std::vector<Algorithm> gemms_;
  std::optional<CudnnAlgorithms> cudnn_;
};

}  // namespace remat::internal
