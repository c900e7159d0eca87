#pragma once

#include <remat/ops/attention/fusion_rules.h>

namespace remat::internal {

namespace attention_operands {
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
}  // namespace attention_operands

struct AttentionProblem {
  std::vector<Spec> operands;
  AttentionSettings settings;
  AttentionSlices slices;

  bool is_backward() const { return operands.size() > attention_operands::kGrad; }
};

using AttentionPointers = std::array<std::byte*, attention_operands::kScratch + 1>;

struct FusedKernel {
  Preparation preparation;
  std::optional<std::string> refusal{};  // why there is none
};

FusionPlatform cudnn_platform(Device device);
FusedKernel prepare_cudnn_attention(const Tensor& query, const AttentionProblem& problem);
void run_cudnn_attention(const Launch& launch, const AttentionPointers& operands);

}  // namespace remat::internal
