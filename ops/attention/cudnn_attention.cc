#include <remat/device/cuda/cuda_backend.h>
#include <remat/ops/attention/attention.h>
#include <remat/ops/plan_cache.h>
#include <remat/runtime/context.h>

#include <cudnn_frontend.h>

#include <bit>

namespace remat::internal {
namespace {

namespace fe = cudnn_frontend;

// A deterministic backward keeps the scores' gradient in its workspace, so it runs on slices of the batch and the
// heads.
constexpr int64_t kSliceScoreBytes = int64_t{256} << 20U;
// Beyond this for one head, the blockwise way keeps the memory linear.
constexpr int64_t kLargestHeadScoreBytes = int64_t{512} << 20U;

// The operands in order. A forward pass has the first five.
enum Operands : size_t {
  kQuery,
  kKey,
  kValue,
  kResult,
  kStatistics,
  kGrad,
  kQueryGrad,
  kKeyGrad,
  kValueGrad,
  kScratch
};

struct AttentionProblem {
  std::vector<Spec> operands;
  AttentionSettings settings;
  int64_t slice_batch;
  int64_t slice_heads;

  bool is_backward() const { return operands.size() > kGrad; }
};

class AttentionPlan final : public LibraryPlan {
 public:
  AttentionPlan(CudaBackend& backend, AttentionProblem problem) : problem_(std::move(problem)) {
    graph_.set_io_data_type(fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    problem_.is_backward() ? add_backward() : add_forward();
    supported_ = graph_.build(backend.cudnn(), {fe::HeurMode_t::A}).is_good() &&
                 graph_.get_workspace_size(workspace_bytes_).is_good();
  }

  bool is_supported() const { return supported_; }
  size_t workspace_bytes() const { return static_cast<size_t>(workspace_bytes_); }

  void run(CudaBackend& backend, const Pointers& pointers) const override {
    const std::lock_guard lock(mutex_);
    const Dims& sizes = problem_.operands[kQuery].sizes;
    for (int64_t batch = 0; batch < sizes[0]; batch += problem_.slice_batch) {
      for (int64_t head = 0; head < sizes[1]; head += problem_.slice_heads) {
        std::unordered_map<int64_t, void*> addresses;
        for (size_t operand = 0; operand < problem_.operands.size(); ++operand) {
          const Spec& spec = problem_.operands[operand];
          const auto first = static_cast<size_t>(batch * spec.strides[0] + head * spec.strides[1]);
          addresses[uid(operand)] = pointers[operand] + first * element_size(spec.dtype);
        }
        fe::error_t status = graph_.execute(backend.cudnn(), addresses, pointers[kScratch]);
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
        .set_dim({problem_.slice_batch, problem_.slice_heads, spec.sizes[2], spec.sizes[3]})
        .set_stride(spec.strides)
        .set_data_type(spec.dtype == kFloat32 ? fe::DataType_t::FLOAT : fe::DataType_t::BFLOAT16);
  }

  std::shared_ptr<Attributes> given(size_t operand) {
    Attributes tensor;
    return graph_.tensor(describe(tensor, operand));
  }

  void add_forward() {
    const auto options = fe::graph::SDPA_attributes()
                             .set_generate_stats(true)
                             .set_attn_scale(problem_.settings.scale)
                             .set_causal_mask(problem_.settings.causal);
    const auto results = graph_.sdpa(given(kQuery), given(kKey), given(kValue), options);
    for (size_t i = 0; i < 2; ++i) describe(*results[i], kResult + i).set_output(true);
  }

  void add_backward() {
    const auto options = fe::graph::SDPA_backward_attributes()
                             .set_attn_scale(problem_.settings.scale)
                             .set_causal_mask(problem_.settings.causal)
                             .set_deterministic_algorithm(true);
    const auto grads = graph_.sdpa_backward(given(kQuery), given(kKey), given(kValue), given(kResult), given(kGrad),
                                            given(kStatistics), options);
    for (size_t i = 0; i < 3; ++i) describe(*grads[i], kQueryGrad + i).set_output(true);
  }

  AttentionProblem problem_;
  mutable fe::graph::Graph graph_;
  mutable std::mutex mutex_;
  int64_t workspace_bytes_ = 0;
  bool supported_ = false;
};

std::shared_ptr<const AttentionPlan> attention_plan(const Tensor& query, const AttentionProblem& problem) {
  static auto* const cache = new PlanCache<const AttentionPlan>;
  std::vector<int64_t> key{query.device().index(), std::bit_cast<int32_t>(problem.settings.scale),
                           problem.settings.causal ? 1 : 0};
  for (const Spec& spec : problem.operands) {
    key.insert(key.end(), spec.sizes.begin(), spec.sizes.end());
    key.insert(key.end(), spec.strides.begin(), spec.strides.end());
  }
  if (std::shared_ptr<const AttentionPlan> known = cache->find(key)) return known;
  Context& context = *storage_of(query).context;
  const auto lock = context.lock();
  return cache->insert(key, std::make_shared<AttentionPlan>(as_cuda(context.backend()), problem));
}

// Its inputs and then its outputs are the plan's operands. One output may pack the three gradients.
class FusedAttention final : public Op {
 public:
  FusedAttention(std::shared_ptr<const AttentionPlan> plan, Specs outputs, bool backward, bool causal)
      : plan_(std::move(plan)), outputs_(std::move(outputs)), backward_(backward), causal_(causal) {}

  const char* name() const override { return backward_ ? "attention_backward" : "attention"; }
  uint64_t variant() const override { return causal_ ? 1 : 0; }
  Specs outputs(std::span<const Spec> /*inputs*/) const override { return outputs_; }
  Preparation prepare(const Problem& /*problem*/) const override { return {plan_->workspace_bytes()}; }
  double flops(const Problem& problem) const override {
    return (backward_ ? 10 : 4) * (causal_ ? 0.5 : 1) *
           static_cast<double>(problem.inputs[kQuery].numel() * problem.inputs[kKey].sizes[2]);
  }

  void run(const Launch& launch) const override {
    LibraryPlan::Pointers pointers{};
    size_t next = 0;
    for (const Operand& input : launch.inputs) pointers[next++] = input.data;
    for (const Operand& output : launch.outputs) pointers[next++] = output.data;
    for (; backward_ && next < kScratch; ++next) {
      pointers[next] = pointers[next - 1] + static_cast<size_t>(outputs_[0].strides[2]) * element_size(kBFloat16);
    }
    pointers[kScratch] = plan_->workspace_bytes() > 0 ? launch.workspace : nullptr;
    as_cuda(launch.backend).held().add(plan_, pointers);
  }

 private:
  std::shared_ptr<const AttentionPlan> plan_;
  Specs outputs_;
  bool backward_;
  bool causal_;
};

Spec heads_inside_positions(const Dims& sizes) { return dense_in_order(sizes, kBFloat16, {0, 2, 1, 3}); }

// cuDNN takes any strides that keep each row whole and aligned.
Tensor as_fusable(const Tensor& tensor) {
  const Spec& spec = spec_of(tensor);
  const auto is_aligned = [](int64_t elements) { return elements > 0 && elements % 8 == 0; };
  const bool suits = spec.strides[3] == 1 && spec.offset % 8 == 0 &&
                     std::all_of(spec.strides.begin(), spec.strides.end() - 1, is_aligned);
  return suits ? tensor : copy_with_spec(tensor, heads_inside_positions(spec.sizes));
}

int64_t largest_divisor_up_to(int64_t number, int64_t limit) {
  int64_t divisor = std::clamp<int64_t>(limit, 1, number);
  while (number % divisor != 0) --divisor;
  return divisor;
}

}  // namespace

std::optional<Results> fused_attention(const AttentionInputs& inputs, const AttentionSettings& settings) {
  const Dims& sizes = inputs.query.sizes();
  const bool is_plain = inputs.query.dtype() == kBFloat16 && !inputs.mask.defined() && settings.dropout == 0;
  const bool has_packs =
      inputs.query.numel() > 0 && inputs.value.numel() > 0 && sizes[3] % 8 == 0 && inputs.value.size(3) % 8 == 0;
  if (!is_plain || !has_packs) return std::nullopt;
  const Tensors operands{as_fusable(inputs.query), as_fusable(inputs.key), as_fusable(inputs.value)};
  const Specs outputs{heads_inside_positions({sizes[0], sizes[1], sizes[2], inputs.value.size(3)}),
                      contiguous_spec({sizes[0], sizes[1], sizes[2], 1}, kFloat32)};
  const auto plan = attention_plan(
      inputs.query, {{spec_of(operands[0]), spec_of(operands[1]), spec_of(operands[2]), outputs[0], outputs[1]},
                     settings,
                     sizes[0],
                     sizes[1]});
  if (!plan->is_supported()) return std::nullopt;
  return execute(std::make_shared<FusedAttention>(plan, outputs, false, settings.causal), operands);
}

std::optional<Results> fused_attention_backward(const AttentionInputs& inputs, const AttentionSettings& settings,
                                                const Tensor& result, const Tensor& statistics, const Tensor& grad,
                                                bool packed) {
  const Dims& sizes = inputs.query.sizes();
  const int64_t head_bytes = 2 * sizes[2] * inputs.key.size(2);
  // A slice's statistics must stay aligned.
  const int64_t heads_that_fit = sizes[2] % 4 == 0 ? kSliceScoreBytes / head_bytes : INT32_MAX;
  const int64_t slice_heads = largest_divisor_up_to(sizes[1], heads_that_fit);
  const int64_t slice_batch = largest_divisor_up_to(sizes[0], heads_that_fit / sizes[1]);
  if (head_bytes * slice_heads * slice_batch > kLargestHeadScoreBytes) return std::nullopt;

  const Tensors operands{as_fusable(inputs.query),
                         as_fusable(inputs.key),
                         as_fusable(inputs.value),
                         result,
                         statistics,
                         with_spec(grad, heads_inside_positions(grad.sizes()))};
  AttentionProblem problem{{}, settings, slice_batch, slice_heads};
  for (const Tensor& operand : operands) problem.operands.push_back(spec_of(operand));
  Specs outputs;
  if (packed) {
    const Spec& all = outputs.emplace_back(contiguous_spec({sizes[0], sizes[2], 3, sizes[1], sizes[3]}, kBFloat16));
    problem.operands.insert(problem.operands.end(), 3,
                            {kBFloat16, sizes, {all.strides[0], all.strides[3], all.strides[1], 1}});
  } else {
    for (size_t i = 0; i < 3; ++i)
      problem.operands.push_back(outputs.emplace_back(heads_inside_positions(operands[i].sizes())));
  }
  const auto plan = attention_plan(inputs.query, problem);
  if (!plan->is_supported()) return std::nullopt;
  return execute(std::make_shared<FusedAttention>(plan, outputs, true, settings.causal), operands);
}

}  // namespace remat::internal
