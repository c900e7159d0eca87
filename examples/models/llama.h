// Llama 2 and 3, Mistral, Qwen 2 and 3 and SmolLM2, with the names and layouts of Hugging Face's models for causal
// language modelling, and with peft's names for LoRA (Hu et al., 2021).
#pragma once

#include <remat/remat.h>

#include "models/llama_config.h"

namespace examples {

// Each is int64 [batch, positions], on the model's device.
struct LlamaInput {
  remat::Tensor tokens;
  remat::Tensor positions{};  // undefined for 0, 1, 2 and so on
  remat::Tensor documents{};  // undefined for one in each row
};

class Llama : public remat::nn::Module {
 public:
  // The weights are zeros, until initialize() or a load gives them values.
  Llama(const LlamaConfig& config, remat::Device device, remat::DType dtype);
  void initialize();
  // Freezes the weights, and gives each linear layer but the last a float32 adapter that starts with no effect.
  void add_adapters(const LoraConfig& lora);
  std::vector<remat::Tensor> trained_parameters() const;

  // From tokens [batch, positions] to logits.
  remat::Tensor forward(const remat::Tensor& tokens) override;
  // The mean cross-entropy over the targets that are not -100, without all the logits at once.
  remat::Tensor loss(const LlamaInput& input, const remat::Tensor& targets);
  // Up to `count` tokens that follow the prompt, without the end token. A temperature of 0 takes the likeliest ones.
  std::vector<int64_t> generate(const std::vector<int64_t>& prompt, int64_t count, double temperature);

  const LlamaConfig& config() const { return config_; }
  const std::optional<LoraConfig>& lora() const { return lora_; }

  // One layer's keys and values of the tokens so far.
  struct Cache {
    remat::Tensor keys, values;
  };

 private:
  // [batch x positions, width]. With caches, one for each layer, the input is a prompt or the one token after the
  // `seen` ones.
  remat::Tensor features(const LlamaInput& input, std::span<Cache> caches = {}, int64_t seen = 0);

  LlamaConfig config_;
  std::optional<LoraConfig> lora_;
  remat::nn::Embedding embed_tokens_{nullptr};
  remat::nn::ModuleList layers_;
  remat::nn::RMSNorm norm_{nullptr};
  remat::nn::Linear lm_head_{nullptr};
};

}  // namespace examples
