// Scaled dot-product attention on [batch, heads, positions, width]. Neither way of computing it holds all the scores.
#pragma once

#include <remat/ops/common.h>

namespace remat::internal {

struct AttentionInputs {
  Tensor query, key, value;
  Tensor mask;       // bool or floating, with four sizes that broadcast to the scores'; may be undefined
  Tensor documents;  // contiguous [batch, positions]; may be undefined
};

struct AttentionSettings {
  float scale;
  bool causal;
  double dropout;
  int64_t window = 0;  // 0 for none
};

// A block of queries at a time, in float32. It serves any device, dtype and mask.
class BlockwiseAttention {
 public:
  // It draws the dropout masks, so that both directions use the same.
  BlockwiseAttention(const AttentionSettings& settings, int64_t queries);

  Tensor forward(const AttentionInputs& inputs) const;
  // The gradients of the query, the key and the value, and if asked for, of the mask.
  Results backward(const AttentionInputs& inputs, const Tensor& grad, bool reaches_mask) const;

 private:
  AttentionSettings settings_;
  bool tf32_ = allow_tf32();
  std::vector<OpPtr> dropouts_;  // one for each block, or none
};

// cuDNN's fused kernels, for tensors on a GPU. If there is none for the problem, each gives nothing and notes why.
// The result, with the heads inside the positions in memory, and each query's log-sum-exp.
std::optional<Results> fused_attention(const AttentionInputs& inputs, const AttentionSettings& settings);
// The three gradients, laid out like the result; or if `packed`, as one [batch, positions, 3, heads, width].
std::optional<Results> fused_attention_backward(const AttentionInputs& inputs, const AttentionSettings& settings,
                                                const Tensor& result, const Tensor& statistics, const Tensor& grad,
                                                bool packed);

}  // namespace remat::internal
