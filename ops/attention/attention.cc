#include <remat/ops/attention/attention.h>

#include <cmath>

namespace remat {
namespace internal {
namespace {

// The operands are the query, the key and the value, or the one tensor that packs them; and then the mask.
AttentionInputs unpack(std::span<const Tensor> operands) {
  if (operands.size() == 4) return {operands[0], operands[1], operands[2], operands[3]};
  const auto part = [&](int64_t which) { return operands[0].select(2, which).transpose(1, 2); };
  return {part(0), part(1), part(2), operands[1]};
}

// The saved tensors are the operands, and after a fused forward its two results.
Tensors attention_gradients(const Backward& b, const AttentionSettings& settings, const BlockwiseAttention& blockwise) {
  const size_t count = b.edges.size();
  const bool packed = count == 2;
  const AttentionInputs inputs = unpack(b.saved.first(count));
  const std::optional<Results> fused =
      b.saved.size() > count
          ? fused_attention_backward(inputs, settings, b.saved[count], b.saved[count + 1], b.grad, packed)
          : std::nullopt;
  const Results made = fused ? *fused : blockwise.backward(inputs, b.grad, b.needs(count - 1));
  Tensors grads(made.begin(), made.end());
  if (packed && !fused) {
    for (Tensor& grad : grads) grad = grad.transpose(1, 2);
    grads = {stack(grads, 2)};
  }
  grads.resize(count);
  return grads;
}

// As [batch, heads, queries, keys], for inputs whose batch has these sizes. It stays broadcast wherever it can, so that
// a bias's gradient is no larger than the bias.
Tensor mask_with_heads(Tensor mask, const Dims& batch) {
  while (mask.sizes().size() < std::max<size_t>(batch.size() + 2, 4)) mask = mask.unsqueeze(0);
  if (mask.dim() == 4) return mask;
  Dims sizes = mask.sizes();
  if (std::any_of(sizes.begin(), sizes.end() - 3, [](int64_t size) { return size != 1; })) {
    for (size_t dim = 0; dim + 1 < batch.size(); ++dim) sizes[dim] = batch[dim];
  }
  return mask.expand(sizes).flatten(0, -4);
}

Tensor attend(const Tensors& sources, const Tensor& mask, double dropout_p, bool is_causal,
              std::optional<double> scale) {
  require(dropout_p >= 0 && dropout_p <= 1, "attention: dropout_p must be from 0 to 1, got ", dropout_p);
  const double width = static_cast<double>(std::max<int64_t>(sources[0].size(-1), 1));
  const AttentionSettings settings{static_cast<float>(scale.value_or(1 / std::sqrt(width))), is_causal, dropout_p};
  const BlockwiseAttention blockwise(settings, sources[0].size(sources.size() == 3 ? 2 : 1));
  Tensors operands = sources;
  operands.push_back(mask);
  Tensors saved = operands;
  Tensor result;
  {
    const NoGradGuard no_grad;
    const AutocastGuard no_autocast(false);
    const AttentionInputs inputs = unpack(operands);
    const std::optional<Results> fused =
        inputs.query.device().is_cuda() ? fused_attention(inputs, settings) : std::nullopt;
    if (fused) saved.insert(saved.end(), fused->begin(), fused->end());
    result = fused ? (*fused)[0] : blockwise.forward(inputs);
  }
  if (wants_gradient(operands)) {
    attach_gradient(result, "attention", operands, saved,
                    [=](const Backward& b) { return attention_gradients(b, settings, blockwise); });
  }
  return result;
}

}  // namespace
}  // namespace internal

using namespace internal;

Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const Tensor& attn_mask, double dropout_p, bool is_causal,
                                    std::optional<double> scale) {
  constexpr const char* kName = "scaled_dot_product_attention";
  require_same_device(kName, {query, key, value, attn_mask});
  Tensors sources{autocast(query, kBFloat16), autocast(key, kBFloat16), autocast(value, kBFloat16)};
  require_floating(kName, sources[0]);
  require_same_dtype(kName, sources[0], sources);
  const bool are_matrices = std::min({query.dim(), key.dim(), value.dim()}) >= 2;
  std::optional<Dims> batch = are_matrices ? broadcast_sizes(batch_sizes(query), batch_sizes(key)) : std::nullopt;
  if (batch) batch = broadcast_sizes(*batch, batch_sizes(value));
  require(batch && query.size(-1) == key.size(-1) && key.size(-2) == value.size(-2), kName,
          ": needs [..., L, E], [..., S, E] and [..., S, V], got ", query.sizes(), ", ", key.sizes(), " and ",
          value.sizes());
  const auto with_heads = [&](const Tensor& tensor, int64_t rows, int64_t columns) {
    const Dims sizes = with_matrix(*batch, rows, columns);
    Tensor full = tensor.sizes() == sizes ? tensor : tensor.expand(sizes);
    while (full.dim() < 4) full = full.unsqueeze(0);
    return full.dim() == 4 ? full : full.flatten(0, -4);
  };
  for (Tensor& source : sources) source = with_heads(source, source.size(-2), source.size(-1));

  Tensor mask;
  if (attn_mask.defined()) {
    const Dims scores = with_matrix(*batch, query.size(-2), key.size(-2));
    require((attn_mask.dtype() == kBool || attn_mask.is_floating_point()) &&
                broadcast_sizes(attn_mask.sizes(), scores) == scores,
            kName, ": the mask must be bool or floating and broadcast to ", scores, ", got ", attn_mask.dtype(),
            " of shape ", attn_mask.sizes());
    mask = mask_with_heads(attn_mask, *batch);
  }
  const Tensor result = attend(sources, mask, dropout_p, is_causal, scale);
  return batch->size() == 2 ? result : result.reshape(with_matrix(*batch, query.size(-2), value.size(-1)));
}

Tensor packed_attention(const Tensor& qkv, double dropout_p, bool is_causal, std::optional<double> scale) {
  require_floating("packed_attention", qkv);
  require(qkv.dim() == 5 && qkv.size(2) == 3, "packed_attention: needs [batch, positions, 3, heads, width], got ",
          qkv.sizes());
  return attend({autocast(qkv, kBFloat16)}, {}, dropout_p, is_causal, scale).transpose(1, 2);
}

}  // namespace remat
