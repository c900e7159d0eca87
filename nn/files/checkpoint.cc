#include <remat/base/check.h>
#include <remat/nn/files/early_files.h>
#include <remat/nn/files/shards.h>
#include <remat/runtime/tensor/modes.h>

#include <charconv>

namespace remat {
namespace {

using internal::as_stored;
using internal::fail;
using internal::require;

constexpr const char* kFormat = "remat-checkpoint";
constexpr int kVersion = 1;
// The layout is the same with or without it; see early_files.h for what differs.
constexpr const char* kRevisionKey = "revision";
constexpr std::string_view kModelPrefix = "model.";
constexpr std::string_view kOptimizerPrefix = "optimizer.";
constexpr std::string_view kSettingPrefix = "setting.";

std::string prefixed(std::string_view prefix, const std::string& name) { return std::string(prefix) + name; }

NamedTensors under(std::string_view prefix, const NamedTensors& tensors) {
  NamedTensors found;
  for (const auto& [name, tensor] : tensors) {
    if (name.starts_with(prefix)) found.insert(name.substr(prefix.size()), tensor);
  }
  return found;
}

std::string text_at(const Metadata& metadata, const std::string& key) {
  const auto found = metadata.find(key);
  return found == metadata.end() ? "" : found->second;
}

template <class Integer>
Integer number_at(const Metadata& metadata, const std::string& key) {
  const std::string text = text_at(metadata, key);
  Integer number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  require(error == std::errc{} && end == text.data() + text.size(), "its ", key, " is missing or is not a number");
  return number;
}

bool is_checkpoint(const TensorFile& file) { return text_at(file.metadata, "format") == kFormat; }

NamedTensors weights_in(const TensorFile& file) {
  return is_checkpoint(file) ? under(kModelPrefix, file.tensors) : file.tensors;
}

// Whether save() or save_checkpoint() of release 0.1 wrote it. Its weights have no version, but have their own style.
bool is_early(const internal::StoredFile& file) {
  if (is_checkpoint(file)) return !file.metadata.contains(kRevisionKey);
  return file.has_sorted_fields && file.metadata == Metadata{{"format", "pt"}};
}

// The file's weights under the model's own names, which need not be UTF-8.
NamedTensors weights_for(const nn::Module& model, const internal::StoredFile& file) {
  std::unordered_map<std::string, std::string> own_names;
  for (const auto& item : model.state_dict()) own_names[as_stored(item.key())] = item.key();
  NamedTensors weights;
  for (const auto& [name, tensor] : weights_in(file)) {
    const auto own = own_names.find(name);
    weights.insert(own == own_names.end() ? name : own->second, tensor);
  }
  return is_early(file) ? internal::without_unused_weights(weights, model) : weights;
}

template <class Load>
auto naming_file(const std::string& path, Load load) {
  try {
    return load();
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    fail("cannot load ", path, ": ", error.what());
  }
}

}  // namespace

void save(const nn::Module& module, const std::string& path) {
  save_safetensors({module.state_dict(), {{"format", "pt"}}}, path);
}

NamedTensors load_weights(const std::string& path) { return weights_in(internal::load_any_weights(path)); }

LoadReport load(nn::Module& module, const std::string& path, const LoadOptions& options) {
  const internal::StoredFile file = internal::load_any_weights(path);
  return naming_file(path, [&] { return module.load_state_dict(weights_for(module, file), options); });
}

void save_checkpoint(const std::string& path, const nn::Module& model, const optim::Optimizer& optimizer,
                     const Progress& progress) {
  const RngState rng = get_rng_state();
  TensorFile file{{},
                  {{"format", kFormat},
                   {"version", std::to_string(kVersion)},
                   {kRevisionKey, "2"},
                   {"position", std::to_string(progress.position)},
                   {"rng_seed", std::to_string(rng.seed)},
                   {"rng_counter", std::to_string(rng.counter)}}};
  for (const auto& [name, value] : progress.settings) file.metadata[prefixed(kSettingPrefix, name)] = value;
  for (const auto& [name, tensor] : model.state_dict()) file.tensors.insert(prefixed(kModelPrefix, name), tensor);
  for (const auto& [name, tensor] : optimizer.state_dict()) {
    file.tensors.insert(prefixed(kOptimizerPrefix, name), tensor);
  }
  save_safetensors(file, path);
}

int64_t load_checkpoint(const std::string& path, nn::Module& model, optim::Optimizer& optimizer,
                        const Metadata& settings) {
  const internal::StoredFile file = internal::read_safetensors(path);
  return naming_file(path, [&] {
    require(is_checkpoint(file), "it holds tensors, but is not a checkpoint");
    const int version = number_at<int>(file.metadata, "version");
    require(version == kVersion, "it has checkpoint version ", version, ", and this release reads version ", kVersion);
    for (const auto& [name, value] : settings) {
      const std::string saved = text_at(file.metadata, prefixed(kSettingPrefix, as_stored(name)));
      require(saved == as_stored(value), "it was saved with ", name, " \"", saved, "\", but this run has \"", value,
              "\"");
    }
    const auto position = number_at<int64_t>(file.metadata, "position");
    const RngState rng{number_at<uint64_t>(file.metadata, "rng_seed"),
                       number_at<uint64_t>(file.metadata, "rng_counter")};

    const NamedTensors previous = optimizer.state_dict();
    const NamedTensors state = under(kOptimizerPrefix, file.tensors);
    optimizer.load_state_dict(is_early(file) ? internal::with_present_positions(state, model, optimizer) : state);
    try {
      model.load_state_dict(weights_for(model, file));
    } catch (...) {
      optimizer.load_state_dict(previous);
      throw;
    }
    set_rng_state(rng);
    return position;
  });
}

}  // namespace remat
