// Loads fused kernels, and launches them.
#include <remat/ops/fusion/fused.h>

#include <remat/device/cuda/driver.h>
#include <remat/device/cuda/status.h>
#include <remat/device/cuda/stream.h>
#include <remat/ops/fusion/compiler.h>
#include <remat/ops/fusion/kernel_plan.h>

#include <absl/container/flat_hash_map.h>

#include <map>
#include <mutex>

namespace remat::internal {
namespace {

struct ReadyKernel {
  KernelShape shape;
  KernelArgument argument;
};

// A kernel serves every card of that capability. It stays loaded, since CUDA graphs refer to it.
CUkernel kernel_for(const KernelOutline& outline, int capability) {
  static std::mutex mutex;
  static auto* const loaded = new std::map<int, absl::flat_hash_map<KernelOutline, CUkernel>>;
  const std::lock_guard lock(mutex);
  CUkernel& kernel = (*loaded)[capability][outline];
  if (kernel != nullptr) return kernel;
  const std::string code = compile_kernel(source_of(outline), capability);
  CUlibrary library = nullptr;
  check_driver(driver_function<decltype(cuLibraryLoadData)>("cuLibraryLoadData")(&library, code.data(), nullptr,
                                                                                 nullptr, 0, nullptr, nullptr, 0),
               "cuLibraryLoadData");
  check_driver(driver_function<decltype(cuLibraryGetKernel)>("cuLibraryGetKernel")(&kernel, library, "fused"),
               "cuLibraryGetKernel");
  return kernel;
}

}  // namespace

Preparation prepare_cuda_chain(const Chain& chain, int device_index) {
  const auto ask = [&](cudaDeviceAttr attribute) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, attribute, device_index), "cudaDeviceGetAttribute");
    return value;
  };
  // Not from card_at(), whose card a test may invent: this code has to load on the real one.
  const int capability = 10 * ask(cudaDevAttrComputeCapabilityMajor) + ask(cudaDevAttrComputeCapabilityMinor);
  const auto kernels = std::make_shared<std::vector<ReadyKernel>>();
  for (const Chain::Pass& pass : chain.passes) {
    KernelPlan plan = plan_kernel(pass);
    const KernelShape shape{kernel_for(plan.outline, capability), plan.blocks, KernelPlan::kThreads, 0,
                            capability >= 90};
    kernels->push_back({shape, std::move(plan.argument)});
  }
  return {0, kernels};
}

void run_cuda_chain(const Launch& launch) {
  for (const ReadyKernel& kernel : *static_cast<const std::vector<ReadyKernel>*>(launch.preparation.settled.get())) {
    absl::InlinedVector<uint64_t, 128> words(kernel.argument.words.begin(), kernel.argument.words.end());
    for (const KernelArgument::Address& address : kernel.argument.addresses) {
      const Operand& operand = (address.is_output ? launch.outputs : launch.inputs)[address.operand];
      words[address.word] += reinterpret_cast<uintptr_t>(operand.data);
    }
    enqueue_kernel(launch.backend, kernel.shape, std::as_bytes(std::span(words)));
  }
}

}  // namespace remat::internal
