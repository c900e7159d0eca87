#include <remat/base/check.h>
#include <remat/base/json_text.h>
#include <remat/nn/files/bounded_json.h>
#include <remat/nn/files/early_files.h>
#include <remat/nn/files/shards.h>
#include <remat/nn/optim/sharding.h>
#include <remat/runtime/tensor/modes.h>
#include <remat/runtime/tensor/tensor_impl.h>

#include <charconv>

namespace remat {
namespace {

using internal::as_stored;
using internal::naming_file;
using internal::require;
using internal::WeightSources;

constexpr const char* kFormat = "remat-checkpoint";
constexpr int kVersion = 1;
// The layout is the same with or without it; see early_files.h for what differs.
constexpr const char* kRevisionKey = "revision";
constexpr const char* kFrozenKey = "frozen";
constexpr const char* kScaleKey = "loss_scale";
constexpr const char* kScaleStepsKey = "loss_scale_steps";
constexpr std::string_view kModelPrefix = "model.";
constexpr std::string_view kOptimizerPrefix = "optimizer.";
constexpr std::string_view kSettingPrefix = "setting.";

std::string prefixed(std::string_view prefix, const std::string& name) { return std::string(prefix) + name; }

WeightSources under(std::string_view prefix, const WeightSources& tensors) {
  WeightSources found;
  for (const auto& [name, tensor] : tensors) {
    if (name.starts_with(prefix)) found.insert(name.substr(prefix.size()), tensor);
  }
  return found;
}

std::string text_at(const Metadata& metadata, const std::string& key) {
  const auto found = metadata.find(key);
  return found == metadata.end() ? "" : found->second;
}

template <class Number>
Number number_at(const Metadata& metadata, const std::string& key) {
  const std::string text = text_at(metadata, key);
  Number number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  require(error == std::errc{} && end == text.data() + text.size(), "its ", key, " is missing or is not a number");
  return number;
}

bool is_checkpoint(const internal::StoredFile& file) { return text_at(file.metadata, "format") == kFormat; }

WeightSources weights_in(const internal::StoredFile& file) {
  return is_checkpoint(file) ? under(kModelPrefix, file.tensors) : file.tensors;
}

// Whether save() or save_checkpoint() of release 0.1 wrote it. Its weights have no version, but have their own style.
bool is_early(const internal::StoredFile& file) {
  if (is_checkpoint(file)) return !file.metadata.contains(kRevisionKey);
  return file.has_sorted_fields && file.metadata == Metadata{{"format", "pt"}};
}

// The file's weights under the model's own names, which need not be UTF-8.
WeightSources weights_for(const nn::Module& model, const internal::StoredFile& file) {
  std::unordered_map<std::string, std::string> own_names;
  for (const auto& item : model.state_dict()) own_names[as_stored(item.key())] = item.key();
  WeightSources weights;
  for (const auto& [name, tensor] : weights_in(file)) {
    const auto own = own_names.find(name);
    weights.insert(own == own_names.end() ? name : own->second, tensor);
  }
  return is_early(file) ? internal::without_unused_weights(weights, model) : weights;
}

// What other ranks keep stays unread. An early file's positions may not be the optimizer's, so all of that is read.
WeightSources state_for(const optim::Optimizer& optimizer, const internal::StoredFile& file) {
  WeightSources state;
  for (const auto& [name, tensor] : under(kOptimizerPrefix, file.tensors)) {
    if (internal::Sharding::keeps(optimizer, name) || is_early(file)) state.insert(name, tensor);
  }
  return state;
}

// The model's own names for the parameters that a checkpoint left out.
std::set<std::string> left_out_of(const internal::StoredFile& file, const nn::Module& model) {
  if (!is_checkpoint(file) || !file.metadata.contains(kFrozenKey)) return {};
  const nlohmann::json list =
      internal::parse_bounded_json(file.metadata.at(kFrozenKey), 1, "its list of frozen weights");
  require(list.is_array() && std::ranges::all_of(list, [](const auto& name) { return name.is_string(); }),
          "its frozen weights are not a list of names");
  const auto stored = list.get<std::set<std::string>>();
  std::set<std::string> names;
  for (const auto& item : model.state_dict()) {
    if (stored.contains(as_stored(item.key()))) names.insert(item.key());
  }
  return names;
}

LoadReport load_weights_of(const internal::StoredFile& file, const nn::Module& model, const LoadOptions& options) {
  return internal::load_state(model, weights_for(model, file), options, left_out_of(file, model));
}

// One that was frozen after the optimizer had updated it is not among them.
std::set<std::string> untrained_parameters(const nn::Module& model, const optim::Optimizer& optimizer,
                                           const NamedTensors& state) {
  std::set<const internal::TensorImpl*> updated;
  for (size_t i = 0; i < optimizer.parameters().size(); ++i) {
    if (state.contains(internal::concat(i, ".step"))) updated.insert(&internal::impl_of(optimizer.parameters()[i]));
  }
  std::set<std::string> names;
  for (const internal::NamedSlot& slot : internal::slots_of(model)) {
    if (!slot.is_parameter() || !slot.tensor.defined() || slot.tensor.requires_grad()) continue;
    if (!updated.contains(&internal::impl_of(slot.tensor))) names.insert(slot.name);
  }
  return names;
}

}  // namespace

void save(const nn::Module& module, const std::string& path) {
  save_safetensors({module.state_dict(), {{"format", "pt"}}}, path);
}

NamedTensors load_weights(const std::string& path) {
  const internal::StoredFile file = internal::open_any_weights(path);
  return naming_file(path, [&] { return internal::read_whole(weights_in(file)); });
}

LoadReport load(nn::Module& module, const std::string& path, const LoadOptions& options) {
  const internal::StoredFile file = internal::open_any_weights(path);
  return naming_file(path, [&] { return load_weights_of(file, module, options); });
}

void save_checkpoint(const std::string& path, const nn::Module& model, const optim::Optimizer& optimizer,
                     const Progress& progress, const CheckpointOptions& options) {
  require(internal::Sharding::of(optimizer) == nullptr, "cannot save ", path,
          ": other ranks hold parts of the optimizer's state; call distributed::save_checkpoint() on all of them");
  save_safetensors(internal::checkpoint_of(model, optimizer, optimizer.state_dict(), progress, options), path);
}

TensorFile internal::checkpoint_of(const nn::Module& model, const optim::Optimizer& optimizer,
                                   const NamedTensors& state, const Progress& progress,
                                   const CheckpointOptions& options) {
  const RngState rng = get_rng_state();
  TensorFile file{{},
                  {{"format", kFormat},
                   {"version", std::to_string(kVersion)},
                   {kRevisionKey, "2"},
                   {"position", std::to_string(progress.position)},
                   {"rng_seed", std::to_string(rng.seed)},
                   {"rng_counter", std::to_string(rng.counter)}}};
  for (const auto& [name, value] : progress.settings) file.metadata[prefixed(kSettingPrefix, name)] = value;
  if (options.scaler != nullptr && options.scaler->is_enabled()) {
    file.metadata[kScaleKey] = internal::json_text(options.scaler->state().scale);
    file.metadata[kScaleStepsKey] = std::to_string(options.scaler->state().good_steps);
  }
  std::set<std::string> frozen;
  if (options.trained_only) frozen = untrained_parameters(model, optimizer, state);
  if (!frozen.empty()) file.metadata[kFrozenKey] = internal::json_text(frozen);
  for (const auto& [name, tensor] : model.state_dict()) {
    if (!frozen.contains(name)) file.tensors.insert(prefixed(kModelPrefix, name), tensor);
  }
  for (const auto& [name, tensor] : state) file.tensors.insert(prefixed(kOptimizerPrefix, name), tensor);
  return file;
}

int64_t load_checkpoint(const std::string& path, nn::Module& model, optim::Optimizer& optimizer,
                        const Metadata& settings, amp::GradScaler* scaler) {
  const internal::StoredFile file = internal::open_safetensors(path);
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
    amp::GradScaler loaded_scaler = scaler != nullptr ? *scaler : amp::GradScaler();
    if (file.metadata.contains(kScaleKey))
      loaded_scaler.set_state(
          {number_at<double>(file.metadata, kScaleKey), number_at<int64_t>(file.metadata, kScaleStepsKey)});

    const NamedTensors previous = optimizer.state_dict();
    const NamedTensors state = internal::read_whole(state_for(optimizer, file));
    optimizer.load_state_dict(is_early(file) ? internal::with_present_positions(state, model, optimizer) : state);
    try {
      load_weights_of(file, model, {});
    } catch (...) {
      optimizer.load_state_dict(previous);
      throw;
    }
    set_rng_state(rng);
    if (scaler != nullptr) *scaler = loaded_scaler;
    return position;
  });
}

}  // namespace remat
