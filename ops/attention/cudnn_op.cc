// cuDNN's attention as one op in each direction.
#include <remat/ops/gpu_libraries.h>

namespace remat::internal {
namespace {

using namespace attention_operands;

// Its inputs and then its outputs are the library call's operands. One output may pack the three gradients.
class CudnnAttentionOp final : public Op {
 public:
  CudnnAttentionOp(Preparation preparation, Specs outputs, bool backward, bool causal)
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
    for (; backward_ && next < kScratch; ++next) pointers[next] = pointers[next - 1] + packed_part_bytes(outputs_[0]);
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
  const FusionRequest request = request_for(inputs, settings, backward);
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

Tensors operands_of(const AttentionInputs& grouped) {
  const AttentionInputs inputs = ungrouped(grouped);
  return {as_fusable(inputs.query), as_fusable(inputs.key), as_fusable(inputs.value)};
}

}  // namespace

std::optional<Results> cudnn_attention(const AttentionInputs& inputs, const AttentionSettings& settings) {
  const std::optional<AttentionSlices> slices = slices_for(inputs, settings, false);
  if (!slices) return std::nullopt;
  const Tensors operands = operands_of(inputs);
  const Specs outputs = fused_outputs(inputs);
  const auto preparation = preparation_for(
      inputs.query,
      {{spec_of(operands[0]), spec_of(operands[1]), spec_of(operands[2]), outputs[0], outputs[1]}, settings, *slices});
  if (!preparation) return std::nullopt;
  return execute(std::make_shared<CudnnAttentionOp>(*preparation, outputs, false, settings.causal), operands);
}

std::optional<Results> cudnn_attention_backward(const AttentionInputs& inputs, const AttentionSettings& settings,
                                                TensorList results, const Tensor& grad, bool packed) {
  const DType dtype = inputs.query.dtype();
  const std::optional<AttentionSlices> slices = slices_for(inputs, settings, true);
  if (!slices) return std::nullopt;
  Tensors operands = operands_of(inputs);
  operands.insert(operands.end(),
                  {results[0], results[1], with_spec(grad, heads_inside_positions(grad.sizes(), dtype))});
  AttentionProblem problem{{}, settings, *slices};
  for (const Tensor& operand : operands) problem.operands.push_back(spec_of(operand));
  Specs outputs;
  if (packed) {
    problem.operands.insert(problem.operands.end(), 3,
                            part_of_packed(outputs.emplace_back(packed_spec(spec_of(inputs.query)))));
  } else {
    for (size_t i = 0; i < 3; ++i)
      problem.operands.push_back(outputs.emplace_back(heads_inside_positions(operands[i].sizes(), dtype)));
  }
  const auto preparation = preparation_for(inputs.query, problem);
  if (!preparation) return std::nullopt;
  return execute(std::make_shared<CudnnAttentionOp>(*preparation, outputs, true, settings.causal), operands);
}

}  // namespace remat::internal
