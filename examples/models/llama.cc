#include "models/llama.h"

#include <algorithm>

namespace examples {
namespace {

namespace nn = remat::nn;
using remat::Tensor;

// What goes into a product is made in that product's dtype, which saves a cast for each one.
Tensor normalized_for_products(const nn::RMSNorm& norm, const Tensor& x) {
  return norm->forward_as(x, remat::is_autocast_enabled() ? remat::get_autocast_dtype() : x.dtype());
}

class AdaptableLinear;
using Adaptable = nn::ModuleHolder<AdaptableLinear>;

class AdaptableLinear : public nn::LinearImpl {
 public:
  AdaptableLinear(int64_t in, int64_t out, bool has_bias) : LinearImpl(in, out, {.bias = has_bias}) {}

  void add_adapter(const LoraConfig& lora) {
    down_ = register_module("lora_A", nn::Linear(weight.size(1), lora.rank, {.bias = false}));
    up_ = register_module("lora_B", nn::Linear(lora.rank, weight.size(0), {.bias = false}));
    nn::init::zeros_(up_->weight);
    scale_ = lora.alpha / static_cast<double>(lora.rank);
  }

  Tensor forward(const Tensor& x) override { return finish(x, down_.is_empty() ? Tensor() : down_(x) * scale_); }

  // For layers with one input. Their adapters narrow it in one product, which reads it once each way.
  static std::vector<Tensor> forward_together(const std::vector<Adaptable>& layers, const Tensor& x) {
    std::vector<Tensor> narrowed(layers.size());
    if (const AdaptableLinear& first = *layers[0]; !first.down_.is_empty()) {
      std::vector<Tensor> downs;
      for (const Adaptable& layer : layers) downs.push_back(layer->down_->weight);
      narrowed = (remat::linear(x, remat::cat(downs)) * first.scale_).split(downs[0].size(0), 1);
    }
    std::vector<Tensor> results;
    for (const Adaptable& layer : layers)
      results.push_back(layer->scoped([&] { return layer->finish(x, narrowed[results.size()]); }, x));
    return results;
  }

 private:
  Tensor finish(const Tensor& x, const Tensor& narrowed) const {
    if (!narrowed.defined()) return remat::linear(x, weight, bias);
    // The large product adds to a matrix for free, and the small one at the price of reading it. Whichever goes second
    // here goes first in the backward pass, so the large one adds on the wider side.
    if (!bias.defined() && weight.size(0) >= weight.size(1)) return remat::addmm(up_(narrowed), x, weight.t());
    return remat::addmm(remat::linear(x, weight, bias), narrowed, up_->weight.t());
  }

  nn::Linear down_{nullptr}, up_{nullptr};
  double scale_ = 0;
};

// What all layers share in one pass. Between them the batch is one matrix with a row for each token: the products that
// read one matrix add up its gradient as they multiply, which they could not through separate views.
struct Places {
  int64_t batch;
  Tensor cos, sin;  // [batch or 1, 1, positions, pairs]
  Tensor documents;
};

class LlamaAttention : public nn::Module {
 public:
  LlamaAttention(const LlamaConfig& config, std::optional<int64_t> window)
      : head_width_(config.head_width), window_(window), dropout_(config.attention_dropout) {
    q_proj_ = register_module("q_proj", Adaptable(config.width, config.heads * head_width_, config.qkv_bias));
    k_proj_ = register_module("k_proj", Adaptable(config.width, config.key_heads * head_width_, config.qkv_bias));
    v_proj_ = register_module("v_proj", Adaptable(config.width, config.key_heads * head_width_, config.qkv_bias));
    o_proj_ = register_module("o_proj", Adaptable(config.heads * head_width_, config.width, config.output_bias));
    if (!config.normalizes_heads) return;
    q_norm_ = register_module("q_norm", nn::RMSNorm(head_width_, {.eps = config.norm_eps}));
    k_norm_ = register_module("k_norm", nn::RMSNorm(head_width_, {.eps = config.norm_eps}));
  }

  Tensor attend(const Tensor& x, const Places& places, Llama::Cache* cache) const {
    const std::vector<Tensor> projected = AdaptableLinear::forward_together({q_proj_, k_proj_, v_proj_}, x);
    const auto heads_of = [&](const Tensor& rows, const nn::RMSNorm& norm) {
      const Tensor heads = rows.view({places.batch, x.size(0) / places.batch, -1, head_width_});
      return (norm.is_empty() ? heads : norm(heads)).transpose(1, 2);
    };
    const Tensor query = remat::rotary_embedding(heads_of(projected[0], q_norm_), places.cos, places.sin);
    Tensor key = remat::rotary_embedding(heads_of(projected[1], k_norm_), places.cos, places.sin);
    Tensor value = heads_of(projected[2], nullptr);
    remat::AttentionOptions options{.dropout_p = is_training() ? dropout_ : 0,
                                    .is_causal = true,
                                    .enable_gqa = true,
                                    .window = window_,
                                    .documents = places.documents};
    if (cache != nullptr && cache->keys.defined()) {
      // The one new token sees all that is left in its window.
      const int64_t first = window_ ? -*window_ : 0;
      key = remat::cat({cache->keys, key}, 2).slice(2, first);
      value = remat::cat({cache->values, value}, 2).slice(2, first);
      options = {.enable_gqa = true};
    }
    if (cache != nullptr) *cache = {key, value};
    return o_proj_(remat::attention(query, key, value, options).transpose(1, 2).reshape({x.size(0), -1}));
  }

 private:
  int64_t head_width_;
  std::optional<int64_t> window_;
  double dropout_;
  Adaptable q_proj_{nullptr}, k_proj_{nullptr}, v_proj_{nullptr}, o_proj_{nullptr};
  nn::RMSNorm q_norm_{nullptr}, k_norm_{nullptr};
};

class LlamaMlp : public nn::Module {
 public:
  explicit LlamaMlp(const LlamaConfig& config)
      : gate_(register_module("gate_proj", Adaptable(config.width, config.inner_width, config.mlp_bias))),
        up_(register_module("up_proj", Adaptable(config.width, config.inner_width, config.mlp_bias))),
        down_(register_module("down_proj", Adaptable(config.inner_width, config.width, config.mlp_bias))) {}

  Tensor forward(const Tensor& x) override {
    const std::vector<Tensor> projected = AdaptableLinear::forward_together({gate_, up_}, x);
    return down_(remat::swiglu(projected[0], projected[1]));
  }

 private:
  Adaptable gate_, up_, down_;
};

class LlamaLayer : public nn::Module {
 public:
  LlamaLayer(const LlamaConfig& config, std::optional<int64_t> window)
      : attention_(register_module("self_attn", std::make_shared<LlamaAttention>(config, window))),
        mlp_(register_module("mlp", std::make_shared<LlamaMlp>(config))),
        first_norm_(register_module("input_layernorm", nn::RMSNorm(config.width, {.eps = config.norm_eps}))),
        second_norm_(register_module("post_attention_layernorm", nn::RMSNorm(config.width, {.eps = config.norm_eps}))) {
  }

  Tensor transform(const Tensor& input, const Places& places, Llama::Cache* cache) const {
    const Tensor x =
        input +
        attention_->scoped(
            [&] { return attention_->attend(normalized_for_products(first_norm_, input), places, cache); }, input);
    return x + mlp_(normalized_for_products(second_norm_, x));
  }

 private:
  std::shared_ptr<LlamaAttention> attention_;
  nn::ModuleHolder<LlamaMlp> mlp_;
  nn::RMSNorm first_norm_, second_norm_;
};

}  // namespace

Llama::Llama(const LlamaConfig& config, remat::Device device, remat::DType dtype) : config_(config) {
  const nn::BuildGuard guard({.device = device, .dtype = dtype, .initialize = false});
  const auto body = register_module("model", std::make_shared<nn::Module>());
  embed_tokens_ =
      body->register_module("embed_tokens", nn::Embedding(config.vocabulary, config.width, {config.padding_token}));
  body->register_module("layers", layers_);
  for (const std::optional<int64_t>& window : config.windows)
    layers_->push_back(std::make_shared<LlamaLayer>(config, window));
  norm_ = body->register_module("norm", nn::RMSNorm(config.width, {.eps = config.norm_eps}));
  lm_head_ = register_module("lm_head", nn::Linear(config.width, config.tied ? 0 : config.vocabulary, {.bias = false}));
  if (config.tied) lm_head_->weight = embed_tokens_->weight;
}

void Llama::initialize() {
  for (const Tensor& parameter : parameters()) {
    if (parameter.dim() == 2) nn::init::normal_(parameter, 0, config_.deviation);
  }
}

void Llama::add_adapters(const LoraConfig& lora) {
  lora_ = lora;
  requires_grad_(false);
  const nn::BuildGuard guard({.device = lm_head_->weight.device()});
  apply([&](nn::Module& module) {
    if (auto* linear = module.as<AdaptableLinear>()) linear->add_adapter(lora);
  });
}

std::vector<Tensor> Llama::trained_parameters() const {
  std::vector<Tensor> trained = parameters();
  std::erase_if(trained, [](const Tensor& parameter) { return !parameter.requires_grad(); });
  return trained;
}

Tensor Llama::features(const LlamaInput& input, std::span<Cache> caches, int64_t seen) {
  const remat::TensorOptions here{.device = input.tokens.device()};
  const int64_t end = seen + input.tokens.size(1);
  const Tensor positions = input.positions.defined() ? input.positions : remat::arange(seen, end, here).unsqueeze(0);
  const Tensor angles =
      positions.unsqueeze(1).unsqueeze(3) * remat::tensor(config_.rope.frequencies(config_.head_width, end), here);
  const Places places{input.tokens.size(0), angles.cos() * config_.rope.amplitude,
                      angles.sin() * config_.rope.amplitude, input.documents};
  Tensor x = embed_tokens_(input.tokens.flatten());
  for (size_t i = 0; i < layers_->size(); ++i) {
    const LlamaLayer& layer = layers_->at<LlamaLayer>(i);
    x = layer.scoped([&] { return layer.transform(x, places, caches.empty() ? nullptr : &caches[i]); }, x);
  }
  return normalized_for_products(norm_, x);
}

Tensor Llama::forward(const Tensor& tokens) {
  return lm_head_(features({tokens})).view({tokens.size(0), tokens.size(1), -1});
}

Tensor Llama::loss(const LlamaInput& input, const Tensor& targets) {
  const Tensor x = features(input);
  return lm_head_->scoped([&] { return remat::linear_cross_entropy(x, lm_head_->weight, targets.flatten()); }, x);
}

std::vector<int64_t> Llama::generate(const std::vector<int64_t>& prompt, int64_t count, double temperature) {
  const remat::NoGradGuard no_grad;
  std::vector<Cache> caches(layers_->size());
  std::vector<int64_t> made;
  Tensor tokens = remat::tensor(prompt, {.device = lm_head_->weight.device()}).unsqueeze(0);
  for (int64_t seen = 0; std::ssize(made) < count;) {
    const Tensor logits = lm_head_(features({tokens}, caches, seen).slice(0, -1)).to(remat::kFloat32);
    seen += tokens.size(1);
    tokens = temperature == 0 ? logits.argmax(1, true) : ((logits - logits.max()) / temperature).exp().multinomial(1);
    const auto token = tokens.item<int64_t>();
    if (std::ranges::count(config_.end_tokens, token) > 0) break;
    made.push_back(token);
  }
  return made;
}

}  // namespace examples
