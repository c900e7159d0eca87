#include <remat/ops/gpu_libraries.h>

#include <remat/runtime/tensor/context.h>

namespace remat::internal {
namespace {

// They stand for an H100.
class EstimatedLibraries final : public GpuLibraries {
 public:
  Preparation matmul(const Problem& /*problem*/, const GemmShape& /*shape*/,
                     const GemmOptions& /*options*/) const override {
    return {};
  }

  // A deterministic weight gradient adds up partial results; the other passes mostly need next to nothing.
  Preparation convolution(const Convolution& conv, TensorList inputs) const override {
    return {conv.pass == ConvPass::kWeightGradient ? 4 * conv.result_spec(inputs[0].dtype()).bytes() : 0};
  }

  FusionPlatform attention_platform(Device /*device*/) const override { return kH100Platform; }

  // It takes it that cuDNN agrees to whatever the rules allow.
  FusedKernel attention(const Tensor& query, const AttentionProblem& problem) const override {
    if (!problem.is_backward()) return {};
    const int64_t heads = problem.slices.batch.length * problem.slices.heads.length;
    const int64_t keys = problem.operands[attention_operands::kKey].sizes[2];
    return {{static_cast<size_t>(heads * head_workspace_bytes(query.size(2), keys))}};
  }

  // CUB double-buffers the keys and the values.
  size_t sort_workspace_bytes(int64_t count, int /*bits*/) const override {
    return 2 * align_up(static_cast<size_t>(count) * sizeof(int64_t));
  }

  Preparation chain(const Chain& /*chain*/, int /*device_index*/) const override { return {}; }
};

}  // namespace

const GpuLibraries& gpu_libraries([[maybe_unused]] Context& context) {
  if constexpr (kWithCuda) {
    if (context.backend().holds_values()) return real_gpu_libraries();
  }
  static const auto* const estimated = new EstimatedLibraries;
  return *estimated;
}

}  // namespace remat::internal
