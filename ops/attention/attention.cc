#include <remat/ops/attention/attention.h>

#include <cmath>

namespace remat {
namespace internal {
namespace {

// The operands are the query, the key and the value, or the one tensor that packs them; and then the mask and the
// documents.
AttentionInputs unpack(std::span<const Tensor> operands) {
  if (operands.size() == 5) return {operands[0], operands[1], operands[2], operands[3], operands[4]};
  const auto part = [&](int64_t which) { return operands[0].select(2, which).transpose(1, 2); };
  return {part(0), part(1), part(2), operands[1], operands[2]};
}

// The saved tensors are the operands, and after a fused forward its two results.
Tensors attention_gradients(const Backward& b, const AttentionSettings& settings, const BlockwiseAttention& blockwise) {
  const size_t count = b.edges.size();
  const bool packed = count == 3;
  const AttentionInputs inputs = unpack(b.saved.first(count));
  const std::optional<Results> fused =
      b.saved.size() > count
          ? fused_attention_backward(inputs, settings, b.saved[count], b.saved[count + 1], b.grad, packed)
          : std::nullopt;
  const Results made = fused ? *fused : blockwise.backward(inputs, b.grad, b.needs(count - 2));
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

// A copy for each of the query's heads. Autograd adds up their gradients.
Tensor with_heads_of(const Tensor& query, const Tensor& grouped) {
  const int64_t heads = query.size(-3);
  const int64_t groups = grouped.size(-3);
  if (groups == heads || groups == 1) return grouped;
  require(groups > 0 && heads % groups == 0,
          "attention: the query's heads must be a multiple of the keys' and the values', got ", query.sizes(), " and ",
          grouped.sizes());
  // With the heads inside the positions, as the fused kernels write the gradient.
  const Tensor by_position = grouped.transpose(-3, -2).unsqueeze(-2);
  Dims sizes = by_position.sizes();
  sizes[sizes.size() - 2] = heads / groups;
  return by_position.expand(sizes).flatten(-3, -2).transpose(-3, -2);
}

// The mask has four dimensions by now.
Tensor attend(const Tensors& sources, const AttentionOptions& options) {
  const double dropout_p = options.dropout_p;
  require(dropout_p >= 0 && dropout_p <= 1, "attention: dropout_p must be from 0 to 1, got ", dropout_p);
  const int64_t window = options.window.value_or(INT64_MAX);
  require(window > 0, "attention: the window must be positive, got ", window);
  const int64_t positions_dim = sources.size() == 3 ? 2 : 1;
  const int64_t queries = sources[0].size(positions_dim);
  const bool window_hides = window < std::max(queries, sources.back().size(positions_dim));
  const double width = static_cast<double>(std::max<int64_t>(sources[0].size(-1), 1));
  const AttentionSettings settings{static_cast<float>(options.scale.value_or(1 / std::sqrt(width))), options.is_causal,
                                   dropout_p, window_hides ? window : 0};
  const BlockwiseAttention blockwise(settings, queries);
  Tensors operands = sources;
  operands.insert(operands.end(), {options.attn_mask, options.documents});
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

Tensor checked_attention(const char* name, const Tensor& query, const Tensor& key, const Tensor& value,
                         AttentionOptions options) {
  require_same_device(name, {query, key, value, options.attn_mask, options.documents});
  Tensors sources{autocast(query), autocast(key), autocast(value)};
  require_floating(name, sources[0]);
  require_same_dtype(name, sources[0], sources);
  if (options.enable_gqa) {
    require(std::min({query.dim(), key.dim(), value.dim()}) >= 3, name,
            ": enable_gqa needs [..., heads, positions, width], got ", query.sizes(), ", ", key.sizes(), " and ",
            value.sizes());
    for (const size_t grouped : {1U, 2U}) sources[grouped] = with_heads_of(query, sources[grouped]);
  }
  const bool are_matrices = std::min({query.dim(), key.dim(), value.dim()}) >= 2;
  std::optional<Dims> batch =
      are_matrices ? broadcast_sizes(batch_sizes(query), batch_sizes(sources[1])) : std::nullopt;
  if (batch) batch = broadcast_sizes(*batch, batch_sizes(sources[2]));
  require(batch && query.size(-1) == key.size(-1) && key.size(-2) == value.size(-2), name,
          ": needs [..., L, E], [..., S, E] and [..., S, V], got ", query.sizes(), ", ", key.sizes(), " and ",
          value.sizes(), options.enable_gqa ? "" : "; for grouped heads, set enable_gqa");
  const auto with_heads = [&](const Tensor& tensor, int64_t rows, int64_t columns) {
    const Dims sizes = with_matrix(*batch, rows, columns);
    Tensor full = tensor.sizes() == sizes ? tensor : tensor.expand(sizes);
    while (full.dim() < 4) full = full.unsqueeze(0);
    return full.dim() == 4 ? full : full.flatten(0, -4);
  };
  for (Tensor& source : sources) source = with_heads(source, source.size(-2), source.size(-1));

  if (const Tensor attn_mask = options.attn_mask; attn_mask.defined()) {
    const Dims scores = with_matrix(*batch, query.size(-2), key.size(-2));
    require((attn_mask.dtype() == kBool || attn_mask.is_floating_point()) &&
                broadcast_sizes(attn_mask.sizes(), scores) == scores,
            name, ": the mask must be bool or floating and broadcast to ", scores, ", got ", attn_mask.dtype(),
            " of shape ", attn_mask.sizes());
    options.attn_mask = mask_with_heads(attn_mask, *batch);
  }
  if (const Tensor documents = options.documents; documents.defined()) {
    require(
        documents.dtype() == kInt64 && batch->size() == 2 && query.size(-2) == key.size(-2) &&
            documents.sizes() == Dims{(*batch)[0], query.size(-2)},
        name,
        ": the documents must be int64 [batch, positions], for a query and keys [batch, heads, positions, width]; got ",
        documents.dtype(), " of shape ", documents.sizes(), " for ", query.sizes(), " and ", key.sizes());
    options.documents = documents.contiguous();
  }
  const Tensor result = attend(sources, options);
  return batch->size() == 2 ? result : result.reshape(with_matrix(*batch, query.size(-2), value.size(-1)));
}

}  // namespace
}  // namespace internal

using namespace internal;

Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value, const AttentionOptions& options) {
  return checked_attention("attention", query, key, value, options);
}

Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const Tensor& attn_mask, double dropout_p, bool is_causal,
                                    std::optional<double> scale, bool enable_gqa) {
  return checked_attention("scaled_dot_product_attention", query, key, value,
                           {attn_mask, dropout_p, is_causal, scale, enable_gqa});
}

Tensor packed_attention(const Tensor& qkv, double dropout_p, bool is_causal, std::optional<double> scale) {
  require_floating("packed_attention", qkv);
  require(qkv.dim() == 5 && qkv.size(2) == 3, "packed_attention: needs [batch, positions, 3, heads, width], got ",
          qkv.sizes());
  return attend({autocast(qkv)}, {{}, dropout_p, is_causal, scale}).transpose(1, 2);
}

}  // namespace remat
