#include "models/gpt.h"

#include <cmath>

#include "common.h"

namespace examples {
namespace {

namespace nn = remat::nn;
using remat::Tensor;

constexpr int64_t kHeadWidth = 64;
constexpr double kDeviation = 0.02;

// The residual stream stays float32; what goes into a product is made in that product's dtype.
Tensor normalized(const nn::LayerNorm& norm, const Tensor& x) {
  return norm->forward_as(x, remat::is_autocast_enabled() ? remat::get_autocast_dtype() : x.dtype());
}

// A linear layer whose weight is [in, out].
class Projection : public nn::Module {
 public:
  Projection(int64_t in, int64_t out, double deviation)
      : weight_(register_parameter("weight", remat::randn({in, out}) * deviation)),
        bias_(register_parameter("bias", remat::zeros(out))) {}
  Tensor forward(const Tensor& x) override {
    return scoped([&] { return remat::linear(x, weight_.t(), bias_); }, x);
  }

 private:
  Tensor weight_;
  Tensor bias_;
};

class GptBlock : public nn::Module {
 public:
  explicit GptBlock(const GptConfig& config) : dropout_(config.dropout) {
    const int64_t width = config.width;
    const double into_stream = kDeviation / std::sqrt(2.0 * static_cast<double>(config.layers));
    ln_1_ = register_module("ln_1", nn::LayerNorm(width));
    const auto attn = register_module("attn", std::make_shared<nn::Module>());
    qkv_ = attn->register_module("c_attn", std::make_shared<Projection>(width, 3 * width, kDeviation));
    mix_ = attn->register_module("c_proj", std::make_shared<Projection>(width, width, into_stream));
    ln_2_ = register_module("ln_2", nn::LayerNorm(width));
    const auto mlp = register_module("mlp", std::make_shared<nn::Module>());
    widen_ = mlp->register_module("c_fc", std::make_shared<Projection>(width, 4 * width, kDeviation));
    narrow_ = mlp->register_module("c_proj", std::make_shared<Projection>(4 * width, width, into_stream));
  }

  Tensor forward(const Tensor& input) override {
    const double p = is_training() ? dropout_ : 0;
    Tensor branch = qkv_->forward(normalized(ln_1_, input)).view({input.size(0), input.size(1), 3, -1, kHeadWidth});
    branch = mix_->forward(remat::packed_attention(branch, p, true).flatten(2));
    const Tensor x = input + remat::dropout(branch, p);
    branch = remat::gelu(widen_->forward(normalized(ln_2_, x)), "tanh");
    return x + remat::dropout(narrow_->forward(branch), p);
  }

 private:
  double dropout_;
  nn::LayerNorm ln_1_{nullptr};
  nn::LayerNorm ln_2_{nullptr};
  std::shared_ptr<Projection> qkv_, mix_, widen_, narrow_;
};

nn::Embedding small_embedding(int64_t rows, int64_t width) {
  nn::Embedding embedding(rows, width);
  const remat::NoGradGuard no_grad;
  embedding->weight.mul_(kDeviation);
  return embedding;
}

}  // namespace

GptConfig gpt_config(const std::string& name) {
  if (name == "gpt2-tiny") return {4, 128, 128};
  if (name == "gpt2") return {12, 768};
  if (name == "gpt2-medium") return {24, 1024};
  if (name == "gpt2-large") return {36, 1280};
  if (name == "gpt2-xl") return {48, 1600};
  throw remat::Error("there is no model \"" + name + "\"; choose gpt2-tiny, gpt2, gpt2-medium, gpt2-large or gpt2-xl");
}

remat::NamedTensors read_gpt_weights(const std::string& path) {
  constexpr std::string_view kPrefix = "transformer.";
  const remat::NamedTensors published = remat::load_weights(path);
  remat::NamedTensors weights;
  for (const auto& [name, tensor] : published) {
    const bool is_mask = name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias");
    if (!is_mask && name != "lm_head.weight")
      weights.insert(name.substr(name.starts_with(kPrefix) ? kPrefix.size() : 0), tensor);
  }
  const Tensor* head = published.find("lm_head.weight");
  if (head != nullptr && !weights.contains("wte.weight")) weights.insert("wte.weight", *head);
  require(head == nullptr || remat::equal(*head, weights["wte.weight"]), "cannot load ", path,
          ": lm_head.weight is not tied to wte.weight");
  for (const char* name : {"wte.weight", "wpe.weight"}) {
    require(weights.contains(name) && weights[name].dim() == 2, "cannot load ", path, ": it has no matrix ", name,
            ", so it is no GPT-2");
  }
  return weights;
}

GptConfig gpt_config_of(const remat::NamedTensors& weights) {
  GptConfig config{0, weights["wte.weight"].size(1), weights["wpe.weight"].size(0), weights["wte.weight"].size(0)};
  while (weights.contains("h." + std::to_string(config.layers) + ".ln_1.weight")) ++config.layers;
  return config;
}

Gpt::Gpt(const GptConfig& config)
    : wte_(register_module("wte", small_embedding(config.vocabulary, config.width))),
      wpe_(register_module("wpe", small_embedding(config.context, config.width))),
      drop_(register_module("drop", nn::Dropout(config.dropout))),
      blocks_(register_module("h", nn::Sequential())),
      ln_f_(register_module("ln_f", nn::LayerNorm(config.width))) {
  require(config.width % kHeadWidth == 0, "GPT-2's width must be a multiple of 64, got ", config.width);
  for (int64_t layer = 0; layer < config.layers; ++layer) blocks_->push_back(std::make_shared<GptBlock>(config));
}

Tensor Gpt::features(const Tensor& tokens) {
  const Tensor embedded = drop_(wte_(tokens) + wpe_->weight.narrow(0, 0, tokens.size(1)));
  return normalized(ln_f_, blocks_(embedded));
}

Tensor Gpt::forward(const Tensor& tokens) { return remat::linear(features(tokens), wte_->weight); }

Tensor Gpt::loss(const Tensor& tokens, const Tensor& next_tokens) {
  return remat::linear_cross_entropy(features(tokens), wte_->weight, next_tokens);
}

}  // namespace examples
