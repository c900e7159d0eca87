#include <remat/ops/gpu_libraries.h>

namespace remat::internal {
namespace {

using namespace attention_operands;

// Its inputs and then its outputs are the library call's operands. One output may pack the three gradients.
class FusedAttention final : public Op {
 public:
  FusedAttention(Preparation preparation, Specs outputs, bool backward, bool causal)
      : preparation_(std::move(preparation)), outputs_(std::move(outputs)), backward_(backward), causal_(causal) {}

  const char* name() const override { return backward_ ? "attention_backward" : "attention"; }
  uint64_t variant() const override { return causal_ ? 1 : 0; }
  Specs outputs(std::span<const Spec> /*inputs*/) const override { return outputs_; }
  Preparation prepare(const Problem& /*problem*/) const override { return preparation_; }
  double flops(const Problem& problem) const override {
    return (backward_ ? 10 : 4) * (causal_ ? 0.5 : 1) *
           static_cast<double>(problem.inputs[kQuery].numel() * problem.inputs[kKey].sizes[2]);
  }

  void run(const Launch& launch) const override {
    AttentionPointers pointers{};
    size_t next = 0;
    for (const Operand& input : launch.inputs) pointers[next++] = input.data;
    for (const Operand& output : launch.outputs) pointers[next++] = output.data;
    for (; backward_ && next < kScratch; ++next) {
      pointers[next] =
          pointers[next - 1] + static_cast<size_t>(outputs_[0].strides[2]) * element_size(outputs_[0].dtype);
    }
    pointers[kScratch] = preparation_.workspace_bytes > 0 ? launch.workspace : nullptr;
    if constexpr (kWithCuda) run_cudnn_attention(launch, pointers);
  }

 private:
  Preparation preparation_;
  Specs outputs_;
  bool backward_;
  bool causal_;
};

// The note names no shape, so that a model whose shapes keep changing gets it once.
void note_refusal(const Tensor& query, bool backward, const std::string& reason) {
  note_slower_path(query, concat(backward ? "attention's backward pass" : "attention",
                                 " runs by blocks of queries, far slower than fused, because ", reason));
}

// Nothing if the rules refuse it, which is then noted.
std::optional<AttentionSlices> slices_for(const AttentionInputs& inputs, const AttentionSettings& settings,
                                          bool backward) {
  const Tensor& query = inputs.query;
  const FusionRequest request{.batch = query.size(0),
                              .heads = query.size(1),
                              .queries = query.size(2),
                              .keys = inputs.key.size(2),
                              .key_width = query.size(3),
                              .value_width = inputs.value.size(3),
                              .dtype = query.dtype(),
                              .has_mask = inputs.mask.defined(),
                              .has_dropout = settings.dropout > 0,
                              .backward = backward,
                              .has_window = settings.window > 0,
                              .has_documents = inputs.documents.defined()};
  const std::optional<std::string> refusal =
      why_not_fused(request, gpu_libraries(query).attention_platform(query.device()));
  if (!refusal) return slice_attention(request);
  note_refusal(query, backward, *refusal);
  return std::nullopt;
}

// Nothing if cuDNN refuses it, which is then noted.
std::optional<Preparation> preparation_for(const Tensor& query, const AttentionProblem& problem) {
  const FusedKernel kernel = gpu_libraries(query).attention(query, problem);
  if (!kernel.refusal) return kernel.preparation;
  note_refusal(query, problem.is_backward(), *kernel.refusal);
  return std::nullopt;
}

Spec heads_inside_positions(const Dims& sizes, DType dtype) { return dense_in_order(sizes, dtype, {0, 2, 1, 3}); }

// cuDNN takes any strides that keep each row whole and aligned.
Tensor as_fusable(const Tensor& tensor) {
  const Spec& spec = spec_of(tensor);
  const auto is_aligned = [](int64_t elements) { return elements > 0 && elements % 8 == 0; };
  const bool suits = spec.strides[3] == 1 && spec.offset % 8 == 0 &&
                     std::all_of(spec.strides.begin(), spec.strides.end() - 1, is_aligned);
  return suits ? tensor : copy_with_spec(tensor, heads_inside_positions(spec.sizes, spec.dtype));
}

}  // namespace

std::optional<Results> fused_attention(const AttentionInputs& inputs, const AttentionSettings& settings) {
  const Dims& sizes = inputs.query.sizes();
  if (inputs.query.numel() == 0 || inputs.value.numel() == 0) return std::nullopt;
  const std::optional<AttentionSlices> slices = slices_for(inputs, settings, false);
  if (!slices) return std::nullopt;
  const Tensors operands{as_fusable(inputs.query), as_fusable(inputs.key), as_fusable(inputs.value)};
  const Specs outputs{
      heads_inside_positions({sizes[0], sizes[1], sizes[2], inputs.value.size(3)}, inputs.query.dtype()),
      contiguous_spec({sizes[0], sizes[1], sizes[2], 1}, kFloat32)};
  const auto preparation = preparation_for(
      inputs.query,
      {{spec_of(operands[0]), spec_of(operands[1]), spec_of(operands[2]), outputs[0], outputs[1]}, settings, *slices});
  if (!preparation) return std::nullopt;
  return execute(std::make_shared<FusedAttention>(*preparation, outputs, false, settings.causal), operands);
}

std::optional<Results> fused_attention_backward(const AttentionInputs& inputs, const AttentionSettings& settings,
                                                const Tensor& result, const Tensor& statistics, const Tensor& grad,
                                                bool packed) {
  const Dims& sizes = inputs.query.sizes();
  const DType dtype = inputs.query.dtype();
  const std::optional<AttentionSlices> slices = slices_for(inputs, settings, true);
  if (!slices) return std::nullopt;
  const Tensors operands{as_fusable(inputs.query),
                         as_fusable(inputs.key),
                         as_fusable(inputs.value),
                         result,
                         statistics,
                         with_spec(grad, heads_inside_positions(grad.sizes(), dtype))};
  AttentionProblem problem{{}, settings, *slices};
  for (const Tensor& operand : operands) problem.operands.push_back(spec_of(operand));
  Specs outputs;
  if (packed) {
    const Spec& all = outputs.emplace_back(contiguous_spec({sizes[0], sizes[2], 3, sizes[1], sizes[3]}, dtype));
    problem.operands.insert(problem.operands.end(), 3,
                            {dtype, sizes, {all.strides[0], all.strides[3], all.strides[1], 1}});
  } else {
    for (size_t i = 0; i < 3; ++i)
      problem.operands.push_back(outputs.emplace_back(heads_inside_positions(operands[i].sizes(), dtype)));
  }
  const auto preparation = preparation_for(inputs.query, problem);
  if (!preparation) return std::nullopt;
  return execute(std::make_shared<FusedAttention>(*preparation, outputs, true, settings.causal), operands);
}

}  // namespace remat::internal
