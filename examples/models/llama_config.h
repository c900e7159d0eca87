// The settings of a model of the Llama family, as Hugging Face's config.json gives them.
#pragma once

#include <optional>

#include "models/rope.h"

namespace examples {

struct LoraConfig {
  int64_t rank;
  double alpha;  // an adapter's result counts alpha / rank times
};

struct LlamaConfig {
  std::string family;  // llama, mistral, qwen2 or qwen3
  int64_t vocabulary = 0, width = 0, inner_width = 0, heads = 0, key_heads = 0, head_width = 0, context = 0;
  std::vector<std::optional<int64_t>> windows;  // one for each layer
  bool qkv_bias = false, output_bias = false, mlp_bias = false, normalizes_heads = false, tied = false;
  double norm_eps = 0, attention_dropout = 0, deviation = 0;
  Rope rope;
  std::optional<int64_t> padding_token;
  std::vector<int64_t> end_tokens;
  std::vector<std::string> unknown_settings;  // for a warning
  std::string json;                           // all of config.json
  std::string generation_json;                // all of generation_config.json, or empty
};

// Throws, naming the setting, on one that would make this code compute another function than the model's.
LlamaConfig read_llama_config(const std::string& folder);
// The file that the folder's config.json names as transformers_weights, or empty.
std::string stated_weights(const std::string& folder);
// Of peft's adapter_config.json.
LoraConfig read_lora_config(const std::string& path);
// The shapes of llama-1b, llama-3b and llama-8b, and of llama-tiny, which a CPU can train. Nothing for other names.
std::optional<LlamaConfig> named_llama_config(const std::string& name, int64_t tiny_vocabulary = 256);

}  // namespace examples
