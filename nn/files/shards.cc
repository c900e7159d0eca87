#include <remat/nn/files/shards.h>

#include <remat/base/check.h>
#include <remat/nn/files/bounded_json.h>

#include <filesystem>
#include <fstream>
#include <set>

namespace remat::internal {
namespace {

namespace fs = std::filesystem;

constexpr uintmax_t kLargestIndex = uintmax_t{32} << 20U;

std::string weights_in_folder(const fs::path& folder) {
  // In the order of transformers, whose saving can leave both.
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    std::error_code absent;
    if (fs::is_regular_file(folder / name, absent)) return folder / name;
  }
  for (const std::string_view ending : {".safetensors.index.json", ".safetensors"}) {
    std::vector<fs::path> found;
    std::error_code error;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
      const std::string name = entry.path().filename();
      if (name.ends_with(ending) && !name.starts_with('.')) found.push_back(entry.path());
    }
    require(!error, "cannot load ", folder.string(), ": ", error.message());
    require(found.size() <= 1, "cannot load ", folder.string(), ": it has several ", ending, " files; name one");
    if (!found.empty()) return found[0];
  }
  fail("cannot load ", folder.string(), ": the folder has no .safetensors file");
}

// From each tensor's name to its shard's.
std::map<std::string, std::string> read_index(const std::string& path) try {
  std::error_code error;
  const uintmax_t bytes = fs::file_size(path, error);
  require(!error, error.message());
  require(bytes <= kLargestIndex, "it is above the limit of 32 MiB for an index");
  std::ifstream in(path);
  require(in.is_open(), std::generic_category().message(errno));
  const nlohmann::json index = parse_bounded_json({std::istreambuf_iterator<char>(in), {}}, 16, "it");
  require(index.contains("weight_map") && index["weight_map"].is_object(),
          "it has no weight_map, so is no index of shards");
  std::map<std::string, std::string> shards;
  for (const auto& item : index["weight_map"].items()) {
    require(item.value().is_string() && !fs::path(item.value().get<std::string>()).has_parent_path(), "the shard of ",
            item.key().substr(0, 200), " is not the name of a file beside it");
    shards[item.key()] = item.value();
  }
  return shards;
} catch (const Error& error) {
  fail("cannot load ", path, ": ", error.what());
}

std::string file_or_index(const std::string& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored) ? weights_in_folder(path) : path;
}

}  // namespace

StoredFile open_any_weights(const std::string& path) {
  const std::string file = file_or_index(path);
  if (!file.ends_with(".json")) return open_safetensors(file);
  std::map<std::string, StoredFile> shards;
  StoredFile whole;
  for (const auto& [name, shard] : read_index(file)) {
    if (!shards.contains(shard)) shards[shard] = open_safetensors(fs::path(file).replace_filename(shard));
    require(shards[shard].tensors.contains(name), "cannot load ", file, ": it puts ", name, " in ", shard,
            ", which lacks it");
    whole.tensors.insert(name, shards[shard].tensors[name]);
  }
  return whole;
}

}  // namespace remat::internal

std::vector<std::string> remat::files_of_weights(const std::string& path) {
  std::vector<std::string> files{internal::file_or_index(path)};
  if (!files[0].ends_with(".json")) return files;
  std::set<std::string> shards;
  for (const auto& [name, shard] : internal::read_index(files[0])) shards.insert(shard);
  for (const std::string& shard : shards) files.push_back(std::filesystem::path(files[0]).replace_filename(shard));
  return files;
}
