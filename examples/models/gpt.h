// GPT-2 (Radford et al., 2019), with the names and layouts of Hugging Face's GPT2Model.
#pragma once

#include <remat/remat.h>

namespace examples {

struct GptConfig {
  int64_t layers;
  int64_t width;  // a head for each 64
  int64_t context = 1024;
  int64_t vocabulary = 50257;
  double dropout = 0;
};

// gpt2 (124M), gpt2-medium, gpt2-large, gpt2-xl, or gpt2-tiny, which a CPU can train.
GptConfig gpt_config(const std::string& name);
// Published files have some entries that are no weights, and may have "transformer." before each name.
remat::NamedTensors read_gpt_weights(const std::string& path);
GptConfig gpt_config_of(const remat::NamedTensors& weights);

class Gpt : public remat::nn::Module {
 public:
  explicit Gpt(const GptConfig& config);
  // From tokens [batch, positions] to logits.
  remat::Tensor forward(const remat::Tensor& tokens) override;
  // The mean cross-entropy, without all the logits at once.
  remat::Tensor loss(const remat::Tensor& tokens, const remat::Tensor& next_tokens);

 private:
  remat::Tensor features(const remat::Tensor& tokens);

  remat::nn::Embedding wte_;
  remat::nn::Embedding wpe_;
  remat::nn::Dropout drop_;
  remat::nn::Sequential blocks_;
  remat::nn::LayerNorm ln_f_;
};

}  // namespace examples
