#include "models/llama_config.h"

#include <nlohmann/json.hpp>

#include <cmath>
#include <filesystem>
#include <fstream>
#include <set>

#include "common.h"

namespace examples {
namespace {

using Json = nlohmann::json;

// Reads a JSON object's settings, and knows which ones were never asked for. A null counts as absent.
class Settings {
 public:
  Settings(Json object, const std::string& name) : object_(std::move(object)) {
    require(object_.is_object(), name, " must be a JSON object");
  }

  bool is_null(const std::string& key) const { return object_.contains(key) && object_[key].is_null(); }
  Json get(const std::string& key, const Json& otherwise = nullptr) {
    known_.insert(key);
    return object_.contains(key) && !is_null(key) ? object_[key] : otherwise;
  }
  int64_t count(const std::string& key, const Json& otherwise = nullptr, int64_t least = 1, int64_t most = 1 << 30) {
    const Json value = get(key, otherwise);
    require(value.is_number_integer() && value >= least && value <= most, key, " must be a whole number from ", least,
            " to ", most, ", but is ", text_of(value));
    return value;
  }
  double number(const std::string& key, const Json& otherwise = nullptr, bool may_be_zero = false) {
    const Json value = get(key, otherwise);
    require(value.is_number() && (value > 0 || (may_be_zero && value == 0)), key, " must be a number ",
            may_be_zero ? "of at least" : "above", " 0, but is ", text_of(value));
    return value;
  }
  bool flag(const std::string& key, bool otherwise = false) { return one_of(key, otherwise, {true, false}); }
  Json one_of(const std::string& key, const Json& otherwise, const std::vector<Json>& supported) {
    return supported_value(key, get(key, otherwise), supported);
  }
  static Json supported_value(const std::string& key, const Json& value, const std::vector<Json>& supported) {
    require(std::ranges::find(supported, value) != supported.end(), key, " is ", text_of(value),
            ", which is not supported; it may be one of ", Json(supported).dump());
    return value;
  }
  void ignore(std::initializer_list<const char*> keys) { known_.insert(keys.begin(), keys.end()); }

  std::vector<std::string> unknown() const {
    std::vector<std::string> keys;
    for (const auto& [key, value] : object_.items()) {
      if (!known_.contains(key) && !value.is_null() && !key.starts_with('_')) keys.push_back(key);
    }
    return keys;
  }

 private:
  static std::string text_of(const Json& value) { return value.is_null() ? "missing" : value.dump().substr(0, 80); }

  Json object_;
  std::set<std::string> known_;
};

// transformers 4 writes rope_theta beside rope_scaling, and transformers 5 puts all of it in rope_parameters.
Rope read_rope(Settings& outer, int64_t context) {
  Settings settings(outer.get("rope_scaling", outer.get("rope_parameters", Json::object())), "the rope scaling");
  Rope rope;
  rope.type =
      settings.one_of("rope_type", settings.get("type", "default"), {"default", "linear", "dynamic", "llama3", "yarn"});
  rope.theta = settings.number("rope_theta", outer.get("rope_theta", rope.theta));
  settings.one_of("partial_rotary_factor", outer.get("partial_rotary_factor", 1), {1});
  if (rope.type != "default") rope.factor = settings.number("factor");
  rope.trained_length = static_cast<double>(context);
  if (rope.type == "llama3" || rope.type == "yarn")
    rope.trained_length = settings.number("original_max_position_embeddings", context);
  if (rope.type == "llama3") {
    rope.slow_turns = settings.number("low_freq_factor");
    rope.fast_turns = settings.number("high_freq_factor");
    require(rope.slow_turns < rope.fast_turns, "low_freq_factor must be below high_freq_factor");
  }
  if (rope.type == "yarn") {
    rope.slow_turns = settings.number("beta_slow", rope.slow_turns);
    rope.fast_turns = settings.number("beta_fast", rope.fast_turns);
    rope.whole_pairs = settings.flag("truncate", true);
    rope.amplitude = settings.number("attention_factor", 1 + 0.1 * std::log(std::max(rope.factor, 1.0)));
  }
  for (const std::string& key : settings.unknown()) fail("the rope scaling's ", key, " is not supported");
  return rope;
}

// layer_types says which layers have the window. Without it, all of Mistral's do, and Qwen's from max_window_layers on.
std::vector<std::optional<int64_t>> read_windows(Settings& settings, const std::string& family) {
  const int64_t layers = settings.count("num_hidden_layers", nullptr, 1, 4096);
  if (family == "llama") return std::vector<std::optional<int64_t>>(static_cast<size_t>(layers));
  const bool is_qwen = family.starts_with("qwen");
  const bool slides = (!is_qwen || settings.flag("use_sliding_window")) && !settings.is_null("sliding_window");
  const std::optional<int64_t> window = slides ? std::optional(settings.count("sliding_window", 4096)) : std::nullopt;
  std::vector<std::optional<int64_t>> windows(static_cast<size_t>(layers), window);
  settings.ignore({"sliding_window"});
  const int64_t first_sliding = is_qwen ? settings.count("max_window_layers", 28, 0) : 0;
  const Json types = settings.get("layer_types");
  require(types.is_null() || (types.is_array() && types.size() == windows.size()), "layer_types must name ", layers,
          " layers");
  for (size_t layer = 0; layer < windows.size(); ++layer) {
    const bool sees_all = types.is_null()
                              ? std::cmp_less(layer, first_sliding)
                              : Settings::supported_value("layer_types", types[layer],
                                                          {"full_attention", "sliding_attention"}) == "full_attention";
    if (sees_all) windows[layer].reset();
  }
  return windows;
}

void read_end_tokens(Settings& settings, LlamaConfig& config) {
  const Json tokens = settings.get("eos_token_id");
  if (!tokens.empty()) config.end_tokens.clear();
  for (const Json& token : tokens) {
    require(token.is_number_integer(), "eos_token_id must be a whole number or a list of them");
    config.end_tokens.push_back(token);
  }
}

// The defaults are those of transformers, which differ by family.
LlamaConfig config_of(const Json& json) {
  Settings settings(json, "it");
  LlamaConfig config;
  config.json = json.dump(2);
  config.family = settings.one_of("model_type", nullptr, {"llama", "mistral", "ministral", "qwen2", "qwen3"});
  // That is what transformers calls a Mistral with layer_types.
  if (config.family == "ministral") config.family = "mistral";
  const std::string& family = config.family;
  require(settings.get("quantization_config").is_null(),
          "quantization_config is not supported; use the model's unquantized weights");
  settings.one_of("hidden_act", "silu", {"silu", "swish"});
  settings.one_of("rope_interleaved", false, {false});
  settings.one_of("is_causal", true, {true});
  config.vocabulary = settings.count("vocab_size");
  config.width = settings.count("hidden_size");
  config.inner_width = settings.count("intermediate_size");
  config.heads = settings.count("num_attention_heads");
  const bool has_all_heads = family == "llama" || settings.is_null("num_key_value_heads");
  config.key_heads = settings.count("num_key_value_heads", has_all_heads ? config.heads : family == "mistral" ? 8 : 32);
  require(config.heads % config.key_heads == 0, "num_attention_heads must be a multiple of num_key_value_heads");
  config.head_width = settings.count("head_dim", family == "qwen3" ? 128 : config.width / config.heads, 4, 4096);
  require(config.head_width % 2 == 0, "head_dim must be even, but is ", config.head_width);
  config.context = settings.count("max_position_embeddings", family == "llama"     ? 2048
                                                             : family == "mistral" ? 131072
                                                                                   : 32768);
  config.windows = read_windows(settings, family);
  config.output_bias = (family == "llama" || family == "qwen3") && settings.flag("attention_bias");
  config.qkv_bias = family == "qwen2" || config.output_bias;
  config.mlp_bias = family == "llama" && settings.flag("mlp_bias");
  config.normalizes_heads = family == "qwen3";
  config.tied = settings.flag("tie_word_embeddings");
  config.norm_eps = settings.number("rms_norm_eps", 1e-6);
  config.attention_dropout = settings.number("attention_dropout", 0, true);
  require(config.attention_dropout < 1, "attention_dropout must be below 1");
  config.deviation = settings.number("initializer_range", 0.02, true);
  config.rope = read_rope(settings, config.context);
  if (!settings.get("pad_token_id").is_null())
    config.padding_token = settings.count("pad_token_id", nullptr, -config.vocabulary, config.vocabulary - 1);
  read_end_tokens(settings, config);
  settings.ignore({"architectures", "bos_token_id", "dtype", "is_llama_config", "pretraining_tp", "torch_dtype",
                   "transformers.js_config", "transformers_version", "transformers_weights", "use_cache"});
  config.unknown_settings = settings.unknown();
  return config;
}

// Errors name the file.
template <class Use>
void read_json(const std::filesystem::path& path, const Use& use) {
  constexpr uintmax_t kMostBytes = 1 << 20;
  constexpr int kMostLevels = 32;
  try {
    require(std::filesystem::is_regular_file(path), "there is no such file");
    require(std::filesystem::file_size(path) <= kMostBytes, "it is larger than 1 MiB");
    use(Json::parse(std::ifstream(path), [&](int depth, Json::parse_event_t /*event*/, const Json& /*parsed*/) {
      require(depth <= kMostLevels, "it is nested deeper than ", kMostLevels, " levels");
      return true;
    }));
  } catch (const std::exception& error) {
    fail("cannot use ", path.string(), ": ", error.what());
  }
}

}  // namespace

LlamaConfig read_llama_config(const std::string& folder) {
  LlamaConfig config;
  read_json(std::filesystem::path(folder) / "config.json", [&](const Json& json) { config = config_of(json); });
  if (const auto path = std::filesystem::path(folder) / "generation_config.json"; exists(path)) {
    read_json(path, [&](const Json& json) {
      Settings settings(json, "it");
      read_end_tokens(settings, config);  // these replace the others, as in transformers
      config.generation_json = json.dump();
    });
  }
  return config;
}

std::string stated_weights(const std::string& folder) {
  const auto path = std::filesystem::path(folder) / "config.json";
  if (!std::filesystem::is_regular_file(path)) return "";
  std::string name;
  read_json(path, [&](const Json& json) {
    const Json value = Settings(json, "it").get("transformers_weights", "");
    require(value.is_string() && !std::filesystem::path(value.get<std::string>()).has_parent_path(),
            "transformers_weights must be the name of a file beside it");
    name = value;
  });
  return name;
}

// Most other variants of LoRA show as tensors that the model lacks.
LoraConfig read_lora_config(const std::string& path) {
  LoraConfig config{};
  read_json(path, [&](const Json& json) {
    Settings settings(json, "it");
    settings.one_of("peft_type", nullptr, {"LORA"});
    for (const char* variant : {"use_rslora", "use_dora", "use_qalora", "fan_in_fan_out"})
      settings.one_of(variant, false, {false});
    for (const char* variant : {"alpha_pattern", "alora_invocation_tokens", "layer_replication"})
      require(settings.get(variant).empty(), variant, " is not supported");
    // The others change the frozen weights as they load.
    settings.one_of("init_lora_weights", true, {true, false, "gaussian", "eva", "orthogonal"});
    config = {settings.count("r", 8), settings.number("lora_alpha", 8)};
  });
  return config;
}

std::optional<LlamaConfig> named_llama_config(const std::string& name, int64_t tiny_vocabulary) {
  const auto shaped = [](int width, int inner_width, int layers, int heads, int key_heads, bool tied,
                         int64_t vocabulary) {
    return config_of({{"architectures", Json::array({"LlamaForCausalLM"})},
                      {"model_type", "llama"},
                      {"hidden_size", width},
                      {"intermediate_size", inner_width},
                      {"num_hidden_layers", layers},
                      {"num_attention_heads", heads},
                      {"num_key_value_heads", key_heads},
                      {"tie_word_embeddings", tied},
                      {"vocab_size", vocabulary},
                      {"max_position_embeddings", 131072}});
  };
  constexpr int kVocabulary = 128256;
  if (name == "llama-tiny") return shaped(128, 384, 4, 4, 2, true, tiny_vocabulary);
  if (name == "llama-1b") return shaped(2048, 8192, 16, 32, 8, true, kVocabulary);
  if (name == "llama-3b") return shaped(3072, 8192, 28, 24, 8, true, kVocabulary);
  if (name == "llama-8b") return shaped(4096, 14336, 32, 32, 8, false, kVocabulary);
  return std::nullopt;
}

}  // namespace examples
