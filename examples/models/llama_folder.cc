#include "models/llama_folder.h"

#include <nlohmann/json.hpp>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "common.h"

namespace examples {
namespace {

namespace fs = std::filesystem;

constexpr const char* kConfig = "config.json";
constexpr const char* kGenerationConfig = "generation_config.json";
constexpr const char* kWeights = "model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";
constexpr const char* kAdapterConfig = "adapter_config.json";
constexpr const char* kAdapterWeights = "adapter_model.safetensors";
constexpr std::string_view kAdapterPrefix = "base_model.model.";
// They go along with a whole model, as they are.
constexpr std::array kCompanions{"added_tokens.json",       "chat_template.jinja", "merges.txt",
                                 "special_tokens_map.json", "tokenizer.json",      "tokenizer.model",
                                 "tokenizer_config.json",   "vocab.json"};

bool is_of_adapter(const std::string& name) { return name.find(".lora_") != std::string::npos; }

remat::LoadReport load_adapters(Llama& model, const fs::path& folder) {
  const LoraConfig saved = read_lora_config(folder / kAdapterConfig);
  const LoraConfig own = model.lora().value_or(LoraConfig{});
  require(own.rank == saved.rank && own.alpha == saved.alpha, "the adapter in ", folder.string(), " needs --lora ",
          saved.rank, " --lora-alpha ", nlohmann::json(saved.alpha));
  remat::NamedTensors weights;
  for (const auto& [name, tensor] : remat::load_weights(folder / kAdapterWeights)) {
    // Training would leave such a tensor out of what it saves.
    require(name.starts_with(kAdapterPrefix) && is_of_adapter(name), "the adapter in ", folder.string(), " holds ",
            name, ", which is not supported");
    weights.insert(name.substr(kAdapterPrefix.size()), tensor);
  }
  return model.load_state_dict(weights, {.strict = false});
}

void save_adapters(const Llama& model, const LoraConfig& lora, const fs::path& folder, const std::string& source) {
  remat::TensorFile file{{}, {{"format", "pt"}}};
  for (const auto& [name, tensor] : model.named_parameters()) {
    if (is_of_adapter(name)) file.tensors.insert(concat(kAdapterPrefix, name), tensor);
  }
  nlohmann::json config{
      {"peft_type", "LORA"},
      {"task_type", "CAUSAL_LM"},
      {"r", lora.rank},
      {"lora_alpha", lora.alpha},
      {"target_modules", {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}}};
  if (!source.empty()) config["base_model_name_or_path"] = fs::absolute(source).string();
  remat::save_safetensors(file, folder / kAdapterWeights);
  write_file(folder / kAdapterConfig, config.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + '\n');
}

// Programs take the end tokens from the one file or the other, so both get them.
void save_configs(const LlamaConfig& settings, remat::DType dtype, const fs::path& folder) {
  nlohmann::json config = nlohmann::json::parse(settings.json);
  // transformers 4 reads the one, and transformers 5 the other.
  config["torch_dtype"] = config["dtype"] = remat::dtype_name(dtype);
  config.erase("transformers_weights");
  nlohmann::json generation = nlohmann::json::object();
  for (const char* key : {"bos_token_id", "pad_token_id"}) {
    if (config.contains(key)) generation[key] = config[key];
  }
  if (!settings.generation_json.empty()) generation = nlohmann::json::parse(settings.generation_json);
  if (const std::vector<int64_t>& ends = settings.end_tokens; !ends.empty())
    config["eos_token_id"] = generation["eos_token_id"] =
        ends.size() == 1 ? nlohmann::json(ends[0]) : nlohmann::json(ends);
  write_file(folder / kConfig, config.dump(2) + '\n');
  write_file(folder / kGenerationConfig, generation.dump(2) + '\n');
}

void save_whole(const Llama& model, const fs::path& folder, const fs::path& source) {
  const remat::NamedTensors weights = model.named_parameters();
  remat::save_safetensors({weights, {{"format", "pt"}}}, folder / kWeights);
  save_configs(model.config(), weights.values()[0].dtype(), folder);
  for (const char* name : kCompanions) {
    if (source.empty() || !exists(source / name)) continue;
    const std::ifstream file(source / name, std::ios::binary);
    require(file.good(), "cannot read ", (source / name).string());
    write_file(folder / name, (std::ostringstream() << file.rdbuf()).str());
  }
}

}  // namespace

bool holds_adapter(const std::string& folder) { return exists(fs::path(folder) / kAdapterConfig); }

std::string weights_of_llama(const std::string& path) {
  const std::string stated = stated_weights(path);
  return stated.empty() ? path : (fs::path(path) / stated).string();
}

bool holds_unused_shards(const std::string& path) {
  return fs::is_regular_file(fs::path(path) / kWeights) && exists(fs::path(path) / kIndex) &&
         stated_weights(path).empty();
}

void load_llama(Llama& model, const std::string& path) {
  const bool is_adapter = holds_adapter(path);
  const remat::LoadReport report =
      is_adapter ? load_adapters(model, path) : remat::load(model, weights_of_llama(path), {.strict = false});
  const std::string unfit = "the weights in " + path + " do not fit the model: ";
  for (const std::string& key : report.mismatched_keys)
    fail(unfit, key, " has another shape than the model's ", model.state_dict()[key].sizes());
  // Early files hold the rotary frequencies, which follow from the settings.
  for (const std::string& key : report.unexpected_keys) require(key.ends_with(".inv_freq"), unfit, "it has no ", key);
  for (const std::string& key : report.missing_keys)
    require(is_adapter || is_of_adapter(key), unfit, "they lack ", key);
}

std::vector<std::string> files_of_llama(const std::string& folder) {
  std::vector<std::string> files;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (name == kConfig || name == kGenerationConfig || name == kAdapterConfig ||
        name.find(".safetensors") != std::string::npos || std::ranges::count(kCompanions, name) > 0)
      files.push_back(entry.path());
  }
  return files;
}

std::vector<std::string> files_to_save(const std::string& folder, bool has_adapters) {
  const fs::path root = folder;
  require(!exists(root / (has_adapters ? kConfig : kAdapterConfig)), "cannot save ",
          has_adapters ? "an adapter" : "a whole model", " in ", folder, ", which holds ",
          has_adapters ? "a whole model" : "an adapter", "; name another folder");
  if (has_adapters) return {root / kAdapterConfig, root / kAdapterWeights};
  require(!exists(root / kIndex), "cannot save in ", folder, ", which holds a model in shards; name another folder");
  std::vector<std::string> files{root / kConfig, root / kGenerationConfig, root / kWeights};
  for (const char* name : kCompanions) files.push_back(root / name);
  return files;
}

void save_llama(const Llama& model, const std::string& folder, const std::string& source) {
  fs::create_directories(folder);
  model.lora() ? save_adapters(model, *model.lora(), folder, source) : save_whole(model, folder, source);
}

}  // namespace examples
