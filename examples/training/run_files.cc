#include "training/run_files.h"

#include <absl/strings/ascii.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <fstream>
#include <set>

#include "data/folder_walk.h"
#include "data/image.h"
#include "training/checkpoint_checks.h"

namespace examples {
namespace {

namespace fs = std::filesystem;

// The file or index in a folder that remat::load_weights() takes.
std::string chosen_weights(const fs::path& folder) {
  for (const std::string ending : {".safetensors.index.json", ".safetensors"}) {
    if (fs::exists(folder / ("model" + ending))) return folder / ("model" + ending);
    const Listing found = list_folder(folder, [&](const fs::path& path) { return path.string().ends_with(ending); });
    if (!found.files.empty()) return found.files[0];
  }
  return "";
}

// A faulty index has none, and its loader will name the fault.
std::vector<std::string> shards_of(const std::string& index) try {
  constexpr uintmax_t kLargestIndex = uintmax_t{32} << 20U;
  std::error_code unreadable;
  if (fs::file_size(index, unreadable) > kLargestIndex) return {};
  const nlohmann::json parsed = nlohmann::json::parse(std::ifstream(index));
  std::set<std::string> shards;
  for (const nlohmann::json& name : parsed.at("weight_map"))
    shards.insert(fs::path(index).replace_filename(name.get<std::string>()));
  return {shards.begin(), shards.end()};
} catch (const nlohmann::json::exception&) {
  return {};
}

void require_weights_kept(const RunFiles& files, const NamedPaths& outputs) {
  std::error_code ignored;
  const std::string weights = fs::is_directory(files.weights, ignored) ? chosen_weights(files.weights) : files.weights;
  if (weights.ends_with(".json")) {
    require_apart(outputs, {"--weights", weights});
    require_apart(outputs, "--weights", shards_of(weights));
  } else if (!weights.empty()) {
    const std::string& successor = is_checkpoint(weights) ? files.checkpoint.name : files.save.name;
    NamedPaths others = outputs;
    std::erase_if(others, [&](const NamedPath& output) { return output.name == successor; });
    require_apart(others, {"--weights", weights});
  }
}

bool is_data_name(const fs::path& path) {
  const std::string name = absl::AsciiStrToLower(path.filename().string());
  return is_image_name(path) || name.ends_with("-ubyte") || name.ends_with("-ubyte.gz");
}

void require_data_kept(const std::string& data, const NamedPaths& outputs) {
  std::error_code ignored;
  if (!fs::is_directory(data, ignored)) return require_apart(outputs, {"--data", data});
  // A large folder takes a while to walk, so only an output that replaces a file with such a name causes that.
  const auto may_be_data = [&](const NamedPath& output) {
    const fs::path replaced = fs::canonical(output.path, ignored);
    return !replaced.empty() && (is_data_name(output.path) || is_data_name(replaced));
  };
  if (std::any_of(outputs.begin(), outputs.end(), may_be_data))
    require_apart(outputs, "--data", walk_folder(data, is_data_name).files);
}

}  // namespace

void require_no_file_is_lost(const RunFiles& files) {
  NamedPaths outputs = files.accounts;
  outputs.insert(outputs.end(), {files.save, files.checkpoint});
  require_writable(outputs);
  // The plan cache need not be writable.
  require_apart(outputs, files.plan_cache);
  outputs.push_back(files.plan_cache);
  require_weights_kept(files, outputs);
  require_data_kept(files.data, outputs);
}

}  // namespace examples
