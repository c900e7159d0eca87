#include <remat/device/cuda/cuda_backend.h>
#include <remat/ops/attention/cudnn_attention.h>
#include <remat/ops/cudnn_dtype.h>
#include <remat/ops/problem_cache.h>
#include <remat/runtime/tensor/context.h>

#include <cudnn_frontend.h>

#include <bit>

namespace remat::internal {
namespace {

namespace fe = cudnn_frontend;
using namespace attention_operands;

class AttentionCall final : public LibraryCall {
 public:
  AttentionCall(CudaBackend& backend, AttentionProblem problem) : problem_(std::move(problem)) {
    description_.set_io_data_type(cudnn_dtype(problem_.operands[kQuery].dtype))
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    problem_.is_backward() ? add_backward() : add_forward();
    fe::error_t status = description_.build(backend.cudnn(), {fe::HeurMode_t::A});
    if (status.is_good()) status = description_.get_workspace_size(workspace_bytes_);
    if (status.is_bad())
      refusal_ = concat("cuDNN ", cudnnGetVersion(), " could build no kernel: ", status.get_message());
  }

  const std::optional<std::string>& refusal() const { return refusal_; }
  size_t workspace_bytes() const { return static_cast<size_t>(workspace_bytes_); }

  void run(CudaBackend& backend, const Pointers& pointers) const override {
    const std::lock_guard lock(mutex_);
    const Dims& sizes = problem_.operands[kQuery].sizes;
    for (const int64_t batch : problem_.slices.batch.starts(sizes[0])) {
      for (const int64_t head : problem_.slices.heads.starts(sizes[1])) {
        std::unordered_map<int64_t, void*> addresses;
        for (size_t operand = 0; operand < problem_.operands.size(); ++operand) {
          const Spec& spec = problem_.operands[operand];
          const auto first = static_cast<size_t>(batch * spec.strides[0] + head * spec.strides[1]);
          addresses[uid(operand)] = pointers[operand] + first * element_size(spec.dtype);
        }
        fe::error_t status = description_.execute(backend.cudnn(), addresses, pointers[kScratch]);
        if (status.is_bad()) fail("cuDNN: running attention failed: ", status.get_message());
      }
    }
  }

 private:
  using Attributes = fe::graph::Tensor_attributes;

  static int64_t uid(size_t operand) { return static_cast<int64_t>(operand) + 1; }

  Attributes& describe(Attributes& tensor, size_t operand) const {
    const Spec& spec = problem_.operands[operand];
    return tensor.set_uid(uid(operand))
        .set_dim({problem_.slices.batch.length, problem_.slices.heads.length, spec.sizes[2], spec.sizes[3]})
        .set_stride(spec.strides)
        .set_data_type(cudnn_dtype(spec.dtype));
  }

  std::shared_ptr<Attributes> given(size_t operand) {
    Attributes tensor;
    return description_.tensor(describe(tensor, operand));
  }

  void add_forward() {
    const auto options = fe::graph::SDPA_attributes()
                             .set_generate_stats(true)
                             .set_attn_scale(problem_.settings.scale)
                             .set_causal_mask(problem_.settings.causal);
    const auto results = description_.sdpa(given(kQuery), given(kKey), given(kValue), options);
    for (size_t i = 0; i < 2; ++i) describe(*results[i], kResult + i).set_output(true);
  }

  void add_backward() {
    const auto options = fe::graph::SDPA_backward_attributes()
                             .set_attn_scale(problem_.settings.scale)
                             .set_causal_mask(problem_.settings.causal)
                             .set_deterministic_algorithm(true);
    const auto grads = description_.sdpa_backward(given(kQuery), given(kKey), given(kValue), given(kResult),
                                                  given(kGrad), given(kStatistics), options);
    for (size_t i = 0; i < 3; ++i) describe(*grads[i], kQueryGrad + i).set_output(true);
  }

  AttentionProblem problem_;
  mutable fe::graph::Graph description_;
  mutable std::mutex mutex_;
  int64_t workspace_bytes_ = 0;
  std::optional<std::string> refusal_;
};

std::shared_ptr<const AttentionCall> attention_call(const Tensor& query, const AttentionProblem& problem) {
  static auto* const cache = new ProblemCache<const AttentionCall>;
  std::vector<int64_t> key{query.device().index(), std::bit_cast<int32_t>(problem.settings.scale),
                           problem.settings.causal ? 1 : 0, static_cast<int64_t>(query.dtype())};
  for (const Spec& spec : problem.operands) {
    key.insert(key.end(), spec.sizes.begin(), spec.sizes.end());
    key.insert(key.end(), spec.strides.begin(), spec.strides.end());
  }
  if (std::shared_ptr<const AttentionCall> known = cache->find(key)) return known;
  Context& context = *storage_of(query).context;
  const auto lock = context.lock();
  return cache->insert(key, std::make_shared<AttentionCall>(as_cuda(context.backend()), problem));
}

}  // namespace

FusionPlatform cudnn_platform(Device device) {
  return {card_at(device.index()).major, static_cast<int64_t>(cudnnGetVersion()), CUDNN_FRONTEND_VERSION};
}

FusedKernel prepare_cudnn_attention(const Tensor& query, const AttentionProblem& problem) {
  const std::shared_ptr<const AttentionCall> call = attention_call(query, problem);
  return {{call->workspace_bytes(), std::static_pointer_cast<const LibraryCall>(call)}, call->refusal()};
}

void run_cudnn_attention(const Launch& launch, const AttentionPointers& operands) {
  LibraryCall::Pointers pointers{};
  std::copy(operands.begin(), operands.end(), pointers.begin());
  as_cuda(launch.backend).held().add(std::static_pointer_cast<const LibraryCall>(launch.preparation.settled), pointers);
}

}  // namespace remat::internal
