#include <remat/ops/attention/attention.h>
#include <remat/ops/random/dropout.h>

#include <cmath>

namespace remat::internal {
namespace {

constexpr int64_t kQueriesPerBlock = 128;

AttentionInputs in_float32(const AttentionInputs& inputs) {
  const auto widened = [](const Tensor& tensor) {
    return with_spec(tensor, contiguous_spec(tensor.sizes(), kFloat32));
  };
  return {widened(inputs.query), widened(inputs.key), widened(inputs.value), inputs.mask};
}

}  // namespace

struct BlockwiseAttention::Block {
  int64_t first;
  Tensor query;       // scaled
  Tensor key, value;  // those that the block's queries can see
  Tensor weights;
};

BlockwiseAttention::BlockwiseAttention(const AttentionSettings& settings, int64_t queries)
    : settings_(settings), blocks_(std::max<int64_t>(1, (queries + kQueriesPerBlock - 1) / kQueriesPerBlock)) {
  for (int64_t index = 0; settings.dropout > 0 && index < blocks_; ++index)
    dropouts_.push_back(draw_dropout(settings.dropout));
}

BlockwiseAttention::Block BlockwiseAttention::block(const AttentionInputs& inputs, int64_t index) const {
  const int64_t first = index * kQueriesPerBlock;
  const int64_t end = std::min(first + kQueriesPerBlock, inputs.query.size(2));
  const int64_t keys = settings_.causal ? std::min(end, inputs.key.size(2)) : inputs.key.size(2);
  Block block{first,
              inputs.query.slice(2, first, end) * settings_.scale,
              inputs.key.slice(2, 0, keys),
              inputs.value.slice(2, 0, keys),
              {}};
  Tensor scores = matmul(block.query, block.key.transpose(2, 3));
  if (settings_.causal) {
    const TensorOptions here{.device = scores.device()};
    scores = scores.masked_fill(arange(keys, here) > arange(first, end, here).unsqueeze(1), -INFINITY);
  }
  if (!inputs.mask.defined() || keys == 0) {
    block.weights = scores.softmax(3);
    return block;
  }
  const Tensor mask = inputs.mask.slice(2, first, end).slice(3, 0, keys);
  scores = mask.dtype() == kBool ? where(mask, scores, -INFINITY) : scores + mask;
  // As in PyTorch, a query that may see nothing gives zeros.
  block.weights = scores.softmax(3).masked_fill(std::get<0>(scores.max(3, true)) == -INFINITY, 0);
  return block;
}

Tensor BlockwiseAttention::dropped(const Tensor& weights, int64_t index) const {
  return dropouts_.empty() ? weights : execute(dropouts_[static_cast<size_t>(index)], {as_contiguous(weights)})[0];
}

Tensor BlockwiseAttention::forward(const AttentionInputs& inputs) const {
  const AttentionInputs wide = in_float32(inputs);
  Tensors results;
  for (int64_t index = 0; index < blocks_; ++index) {
    const Block part = block(wide, index);
    results.push_back(matmul(dropped(part.weights, index), part.value).to(inputs.query.dtype()).transpose(1, 2));
  }
  return cat(results, 1).transpose(1, 2).detach();
}

Tensors BlockwiseAttention::backward(const AttentionInputs& inputs, const Tensor& grad) const {
  const AttentionInputs wide = in_float32(inputs);
  const Tensor key_grad = zeros_like(wide.key);
  const Tensor value_grad = zeros_like(wide.value);
  Tensors query_grads;
  for (int64_t index = 0; index < blocks_; ++index) {
    const Block part = block(wide, index);
    const Tensor result_grad = grad.narrow(2, part.first, part.query.size(2)).to(kFloat32);
    value_grad.narrow(2, 0, part.key.size(2)).add_(matmul(dropped(part.weights, index).transpose(2, 3), result_grad));
    const Tensor weights_grad = dropped(matmul(result_grad, part.value.transpose(2, 3)), index);
    const Tensor scores_grad = part.weights * (weights_grad - (weights_grad * part.weights).sum(3, true));
    key_grad.narrow(2, 0, part.key.size(2)).add_(matmul(scores_grad.transpose(2, 3), part.query));
    query_grads.push_back(matmul(scores_grad, part.key) * settings_.scale);
  }
  return {cat(query_grads, 2), key_grad, value_grad};
}

}  // namespace remat::internal
