#include <remat/ops/attention/attention.h>

#include <cmath>

namespace remat {
namespace internal {
namespace {

// The tensors that gradients go to: the query, the key and the value, or the one that packs them.
AttentionInputs unpack(std::span<const Tensor> sources, const Tensor& mask) {
  if (sources.size() == 3) return {sources[0], sources[1], sources[2], mask};
  const auto part = [&](int64_t which) { return sources[0].select(2, which).transpose(1, 2); };
  return {part(0), part(1), part(2), mask};
}

// The saved tensors are the sources, the mask, and after a fused forward its two results.
Tensors attention_gradients(const Backward& b, const AttentionSettings& settings, const BlockwiseAttention& blockwise) {
  const size_t count = b.edges.size();
  const AttentionInputs inputs = unpack(b.saved.first(count), b.saved[count]);
  if (b.saved.size() > count + 1) {
    const std::optional<Results> fused =
        fused_attention_backward(inputs, settings, b.saved[count + 1], b.saved[count + 2], b.grad, count == 1);
    if (fused) return {fused->begin(), fused->end()};
  }
  Tensors grads = blockwise.backward(inputs, b.grad);
  if (count == 3) return grads;
  for (Tensor& grad : grads) grad = grad.transpose(1, 2);
  return {stack(grads, 2)};
}

Tensor attend(const Tensors& sources, const Tensor& mask, double dropout_p, bool is_causal,
              std::optional<double> scale) {
  require(dropout_p >= 0 && dropout_p <= 1, "attention: dropout_p must be from 0 to 1, got ", dropout_p);
  const double width = static_cast<double>(std::max<int64_t>(sources[0].size(-1), 1));
  const AttentionSettings settings{static_cast<float>(scale.value_or(1 / std::sqrt(width))), is_causal, dropout_p};
  const BlockwiseAttention blockwise(settings, sources[0].size(sources.size() == 3 ? 2 : 1));
  Tensors saved = sources;
  saved.push_back(mask);
  Tensor result;
  {
    const NoGradGuard no_grad;
    const AutocastGuard no_autocast(false);
    const AttentionInputs inputs = unpack(sources, mask);
    const std::optional<Results> fused =
        inputs.query.device().is_cuda() ? fused_attention(inputs, settings) : std::nullopt;
    if (fused) saved.insert(saved.end(), fused->begin(), fused->end());
    result = fused ? (*fused)[0] : blockwise.forward(inputs);
  }
  if (wants_gradient(sources)) {
    attach_gradient(result, "attention", sources, saved,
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
    require(!wants_gradient({attn_mask}), kName, ": the mask gets no gradient; detach it");
    mask = with_heads(attn_mask, query.size(-2), key.size(-2));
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
