#include "training/run_files.h"

#include <remat/remat.h>

#include <absl/strings/ascii.h>

#include <algorithm>

#include "common.h"

namespace examples {
namespace {

namespace fs = std::filesystem;

void require_weights_kept(const RunFiles& files, NamedPaths outputs) {
  std::vector<std::string> weights;
  try {
    weights = remat::files_of_weights(files.weights);
    // One whole file may be trained in place.
    if (weights.size() == 1) {
      const bool is_checkpoint = remat::load_metadata(weights[0])["format"] == "remat-checkpoint";
      const std::string& successor = is_checkpoint ? files.checkpoint.name : files.save.name;
      std::erase_if(outputs, [&](const NamedPath& output) { return output.name == successor; });
    }
  } catch (const remat::Error&) {
    weights = {files.weights};  // the load will name the fault, unless a checkpoint makes it needless
  }
  require_apart(outputs, "--weights", weights);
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
  if (!files.weights.empty()) require_weights_kept(files, outputs);
  require_data_kept(files.data, outputs);
  for (const NamedPath& input : files.other_inputs) require_apart(outputs, input);
}

}  // namespace examples
