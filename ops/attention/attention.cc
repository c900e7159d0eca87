#include <remat/ops/attention/attention.h>
#include <remat/ops/gpu_libraries.h>
#include <remat/runtime/tensor/random_draw.h>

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

enum class AttentionPath { kBlocks, kTiles, kCudnn };

// What a call settles, for both directions.
struct AttentionRun {
  AttentionSettings settings;
  AttentionPath path = AttentionPath::kBlocks;
  bool tf32 = allow_tf32();

  // It picks the path.
  Results forward(const AttentionInputs& inputs) {
    const NoGradGuard no_grad;
    const AutocastGuard no_autocast(false);
    const Tensor& query = inputs.query;
    if (query.device().is_cuda() && query.numel() > 0 && inputs.value.numel() > 0) {
      if (goes_by_tiles(request_for(inputs, settings, false),
                        gpu_libraries(query).attention_platform(query.device()))) {
        path = AttentionPath::kTiles;
        return tiled_attention(inputs, settings);
      }
      if (const std::optional<Results> results = cudnn_attention(inputs, settings)) {
        path = AttentionPath::kCudnn;
        return *results;
      }
    }
    return {blockwise_attention(inputs, settings, tf32)};
  }

  Results backward(const AttentionInputs& inputs, TensorList results, const Tensor& grad,
                   GradientRequest request) const {
    if (path == AttentionPath::kTiles) return tiled_attention_backward(inputs, settings, results, grad, request);
    if (path == AttentionPath::kCudnn) {
      if (auto grads = cudnn_attention_backward(inputs, settings, results, grad, request.packed)) return *grads;
    }
    return blockwise_attention_backward(inputs, settings, tf32, grad, request.reaches_mask);
  }

  // The saved tensors are the operands, and after a fused forward pass its results.
  Tensors gradients(const Backward& b) const {
    const AutocastGuard no_autocast(false);
    const size_t count = b.edges.size();
    const GradientRequest request{.packed = count == 3, .reaches_mask = b.needs(count - 2)};
    const AttentionInputs inputs = unpack(b.saved.first(count));
    const Results made = backward(inputs, b.saved.subspan(count), b.grad, request);
    Tensors grads(made.begin(), made.end());
    if (!request.packed) {
      for (const size_t grouped : {1U, 2U}) grads[grouped] = summed_by_group(grads[grouped], inputs.key.size(1));
    } else if (grads.size() > 1) {
      for (Tensor& grad : grads) grad = grad.transpose(1, 2);
      grads = {stack(grads, 2)};
    }
    grads.resize(count);
    return grads;
  }
};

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

// A key's or a value's batch sizes, once each of its heads is repeated for its group.
Dims batch_with_heads_of(const Tensor& query, const Tensor& grouped) {
  const int64_t groups = grouped.size(-3);
  require(groups == query.size(-3) || (groups > 0 && query.size(-3) % groups == 0),
          "attention: the query's heads must be a multiple of the keys' and the values', got ", query.sizes(), " and ",
          grouped.sizes());
  Dims sizes = batch_sizes(grouped);
  sizes[sizes.size() - 1] = query.size(-3);
  return sizes;
}

// The mask has four dimensions by now.
Tensor attend(const Tensors& sources, const AttentionOptions& options) {
  const double dropout_p = options.dropout_p;
  require(dropout_p >= 0 && dropout_p <= 1, "attention: dropout_p must be from 0 to 1, got ", dropout_p);
  const int64_t window = options.window.value_or(INT64_MAX);
  require(window > 0, "attention: the window must be positive, got ", window);
  const int64_t positions_dim = sources.size() == 3 ? 2 : 1;
  const int64_t queries = sources[0].size(positions_dim);
  const int64_t keys = sources.back().size(positions_dim);
  const double width = static_cast<double>(std::max<int64_t>(sources[0].size(-1), 1));
  AttentionRun run{{.scale = static_cast<float>(options.scale.value_or(1 / std::sqrt(width))),
                    .causal = options.is_causal,
                    .window = window < std::max(queries, keys) ? window : 0}};
  std::optional<RandomDraw> counter;
  if (dropout_p > 0) run.settings.dropout = DropoutPattern::of(counter.emplace().state(), dropout_p, queries, keys);
  Tensors operands = sources;
  operands.insert(operands.end(), {options.attn_mask, options.documents});
  const Results results = run.forward(unpack(operands));
  Tensor result = results[0];
  if (!wants_gradient(operands)) return result;
  Tensors saved = operands;
  if (run.path != AttentionPath::kBlocks) saved.insert(saved.end(), results.begin(), results.end());
  attach_gradient(result, "attention", operands, saved, [run](const Backward& b) { return run.gradients(b); });
  return result;
}

Tensor checked_attention(const char* name, const Tensor& query, const Tensor& key, const Tensor& value,
                         AttentionOptions options) {
  require_same_device(name, {query, key, value, options.attn_mask, options.documents});
  Tensors sources{autocast(query), autocast(key), autocast(value)};
  require_floating(name, sources[0]);
  require_same_dtype(name, sources[0], sources);
  const int64_t least_rank = std::min({query.dim(), key.dim(), value.dim()});
  require(!options.enable_gqa || least_rank >= 3, name, ": enable_gqa needs [..., heads, positions, width], got ",
          query.sizes(), ", ", key.sizes(), " and ", value.sizes());
  std::optional<Dims> batch = least_rank >= 2 ? std::optional(batch_sizes(query)) : std::nullopt;
  for (const Tensor& other : {key, value}) {
    if (batch)
      batch = broadcast_sizes(*batch, options.enable_gqa ? batch_with_heads_of(query, other) : batch_sizes(other));
  }
  require(batch && query.size(-1) == key.size(-1) && key.size(-2) == value.size(-2), name,
          ": needs [..., L, E], [..., S, E] and [..., S, V], got ", query.sizes(), ", ", key.sizes(), " and ",
          value.sizes(), options.enable_gqa ? "" : "; for grouped heads, set enable_gqa");
  // The keys and the values keep fewer heads than the query only if they have the same.
  Dims key_batch = *batch;
  if (least_rank >= 3 && key.size(-3) == value.size(-3) && key.size(-3) < query.size(-3)) {
    key_batch[key_batch.size() - 1] = key.size(-3);
  } else if (options.enable_gqa) {
    for (const size_t grouped : {1U, 2U}) sources[grouped] = with_heads_of(query, sources[grouped]);
  }
  for (size_t i = 0; i < sources.size(); ++i) {
    Tensor& source = sources[i];
    const Dims sizes = with_matrix(i == 0 ? *batch : key_batch, source.size(-2), source.size(-1));
    if (source.sizes() != sizes) source = source.expand(sizes);
    while (source.dim() < 4) source = source.unsqueeze(0);
    if (source.dim() > 4) source = source.flatten(0, -4);
  }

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
