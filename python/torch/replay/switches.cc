#include <remat/python/torch/replay/switches.h>

#include <ATen/Parallel.h>
#include <c10/core/AutogradState.h>
#include <c10/core/DefaultDtype.h>

// ATen/autocast_mode.h would bring in every op's header.
namespace at::autocast {
TORCH_API at::ScalarType get_autocast_dtype(at::DeviceType device_type);
TORCH_API void set_autocast_dtype(at::DeviceType device_type, at::ScalarType dtype);
}  // namespace at::autocast

namespace remat::internal {
namespace {

constexpr std::array kFloat32Ops{at::Float32Op::MATMUL, at::Float32Op::CONV, at::Float32Op::RNN};

bool may_set_thread_count = true;

at::Float32Backend library_of(c10::DeviceType device) {
  return device == c10::kCPU ? at::Float32Backend::MKLDNN : at::Float32Backend::CUDA;
}

void set_reduction(void (at::Context::*set)(bool, bool), at::CuBLASReductionOption option) {
  (at::globalContext().*set)(option == at::CuBLASReductionOption::AllowReducedPrecisionWithSplitK,
                             option != at::CuBLASReductionOption::DisallowReducedPrecisionDisallowSplitK);
}

}  // namespace

Switches::Switches(c10::DeviceType device_type)
    : device(device_type),
      keys(c10::impl::tls_local_dispatch_key_set()),
      default_dtype(c10::get_default_dtype_as_scalartype()),
      autocast_dtype(at::autocast::get_autocast_dtype(device)),
      grad_mode(c10::AutogradState::get_tls_state().get_grad_mode()),
      inference_mode(c10::AutogradState::get_tls_state().get_inference_mode()),
      is_deterministic(at::globalContext().deterministicAlgorithms()),
      only_warns(at::globalContext().deterministicAlgorithmsWarnOnly()) {
  at::Context& context = at::globalContext();
  for (size_t i = 0; i < precisions.size(); ++i)
    precisions[i] = context.float32Precision(library_of(device), kFloat32Ops[i]);
  if (device == c10::kCPU) {
    threads = at::get_num_threads();
    uses_onednn = context.userEnabledMkldnn();
    uses_nnpack = context.userEnabledNNPACK();
    return;
  }
  uses_cudnn = context.userEnabledCuDNN();
  cudnn_benchmarks = context.benchmarkCuDNN();
  cudnn_is_deterministic = context.deterministicCuDNN();
  accumulates_in_half = context.allowFP16AccumulationCuBLAS();
  half_reduction = context.allowFP16ReductionCuBLAS();
  bfloat_reduction = context.allowBF16ReductionCuBLAS();
  blas = context.blasPreferredBackend();
  linalg = context.linalgPreferredBackend();
}

void Switches::apply() const {
  const Switches now(device);
  at::Context& context = at::globalContext();
  c10::impl::_force_tls_local_dispatch_key_set(keys);
  c10::AutogradState::get_tls_state().set_grad_mode(grad_mode);
  c10::AutogradState::get_tls_state().set_inference_mode(inference_mode);
  at::autocast::set_autocast_dtype(device, autocast_dtype);
  for (size_t i = 0; i < precisions.size(); ++i) {
    if (now.precisions[i] != precisions[i])
      context.setFloat32Precision(library_of(device), kFloat32Ops[i], precisions[i]);
  }
  if (now.default_dtype != default_dtype) c10::set_default_dtype(c10::scalarTypeToTypeMeta(default_dtype));
  if (now.is_deterministic != is_deterministic || now.only_warns != only_warns) {
    context.setDeterministicAlgorithms(is_deterministic, only_warns);
  }
  if (now.threads != threads && may_set_thread_count) at::set_num_threads(threads);
  if (now.uses_onednn != uses_onednn) context.setUserEnabledMkldnn(uses_onednn);
  if (now.uses_nnpack != uses_nnpack) context.setUserEnabledNNPACK(uses_nnpack);
  if (now.uses_cudnn != uses_cudnn) context.setUserEnabledCuDNN(uses_cudnn);
  if (now.cudnn_benchmarks != cudnn_benchmarks) context.setBenchmarkCuDNN(cudnn_benchmarks);
  if (now.cudnn_is_deterministic != cudnn_is_deterministic) context.setDeterministicCuDNN(cudnn_is_deterministic);
  if (now.accumulates_in_half != accumulates_in_half) context.setAllowFP16AccumulationCuBLAS(accumulates_in_half);
  if (now.half_reduction != half_reduction) set_reduction(&at::Context::setAllowFP16ReductionCuBLAS, half_reduction);
  if (now.bfloat_reduction != bfloat_reduction)
    set_reduction(&at::Context::setAllowBF16ReductionCuBLAS, bfloat_reduction);
  if (now.blas != blas) context.setBlasPreferredBackend(blas);
  if (now.linalg != linalg) context.setLinalgPreferredBackend(linalg);
}

void leave_thread_count_alone() { may_set_thread_count = false; }

}  // namespace remat::internal
