#include <remat/device/cuda/cuda_backend.h>
#include <remat/ops/attention/tiled/problem.h>
#include <remat/ops/fusion/fused.h>
#include <remat/ops/gpu_libraries.h>
#include <remat/ops/indexing/sort.h>

namespace remat::internal {
namespace {

class RealLibraries final : public GpuLibraries {
 public:
  Preparation matmul(const Problem& problem, const GemmShape& shape, const GemmOptions& options) const override {
    return prepare_cuda_matmul(problem, shape, options);
  }
  Preparation convolution(const Convolution& conv, TensorList inputs) const override {
    return choose_cuda_convolution(conv, inputs);
  }
  FusionPlatform attention_platform(Device device) const override {
    FusionPlatform platform = cudnn_platform(device);
    platform.has_tiled_kernels = tiled::is_built_for(card_at(device.index()));
    return platform;
  }
  FusedKernel attention(const Tensor& query, const AttentionProblem& problem) const override {
    return prepare_cudnn_attention(query, problem);
  }
  size_t sort_workspace_bytes(int64_t count, int bits) const override { return cuda_sort_workspace_bytes(count, bits); }
  Preparation chain(const Chain& chain, int device_index) const override {
    return prepare_cuda_chain(chain, device_index);
  }
};

}  // namespace

void tiled::run_pass(const Launch& launch, const Problem& problem, Pass pass) {
  (as_cuda(launch.backend).card().major == 9 ? run_on_hopper : run_on_ampere)(launch, problem, pass);
}

const GpuLibraries& real_gpu_libraries() {
  static const auto* const libraries = new RealLibraries;
  return *libraries;
}

}  // namespace remat::internal
