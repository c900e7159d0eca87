// Launches generated kernels on PyTorch's stream.
#include <remat/base/plan_cache_path.h>
#include <remat/device/cuda/launch.h>
#include <remat/python/torch/fusion/chain_kernel.h>
#include <remat/runtime/codegen/compiler.h>
#include <remat/runtime/codegen/cuda_chain.h>
#include <remat/runtime/codegen/kernel_store.h>

#include <c10/cuda/CUDAGuard.h>

namespace remat::internal {
namespace {

#include "aten_functions.inc"

constexpr Toolchain kAtenToolchain{kFunctionsH, [] { return kernel_store_beside(default_plan_cache()); }};

class CudaChain final : public ChainKernel {
 public:
  CudaChain(DeviceArena& arena, const Chain& chain) : arena_(arena) {
    const c10::cuda::CUDAGuard on_card(arena.device());
    kernels_ = load_chain(chain, arena.device().index(), kAtenToolchain);
  }

  void run(Addresses inputs, Addresses outputs) const override {
    const c10::cuda::CUDAGuard on_card(arena_.device());
    auto* const stream = static_cast<cudaStream_t>(arena_.backend().native_stream());
    for (const CudaKernel& kernel : kernels_) {
      KernelArgument::Words words = kernel.argument.bound_to(
          [&](size_t operand, bool is_output) { return (is_output ? outputs : inputs)[operand]; });
      launch_now({kernel.function, kernel.blocks, KernelPlan::kThreads, 0, kernel.may_start_early}, words.data(),
                 stream);
    }
  }

 private:
  DeviceArena& arena_;
  std::vector<CudaKernel> kernels_;
};

}  // namespace

std::unique_ptr<ChainKernel> make_cuda_chain(DeviceArena& arena, const Chain& chain) {
  return std::make_unique<CudaChain>(arena, chain);
}

void compile_for_tests(const Chain& chain, int capability) {
  for (const Chain::Pass& pass : chain.passes)
    compile_kernel(source_of(plan_kernel(pass).outline, kFunctionsH), capability, kAtenToolchain.kernel_store());
}

}  // namespace remat::internal
