#include <remat/loaders/image_folders.h>

#include <absl/strings/str_join.h>

#include <algorithm>

#include <remat/base/check.h>
#include <remat/loaders/colour_reader.h>
#include <remat/loaders/folder_walk.h>
#include <remat/loaders/image_internals.h>

namespace remat::data {

using internal::list_folder;
using internal::require;

namespace {

namespace fs = std::filesystem;

// The middle seven eighths of the shorter side, as ImageNet models are tested.
Crop central_crop(const Image& image) {
  const double side = 0.875 * static_cast<double>(std::min(image.height, image.width));
  const double height = side / static_cast<double>(image.height);
  const double width = side / static_cast<double>(image.width);
  return {(1 - height) / 2, (1 - width) / 2, height, width};
}

}  // namespace

Splits find_splits(const fs::path& folder) {
  require(fs::is_directory(folder), "cannot read data from ", folder.string(), ": there is no such folder");
  if (!fs::is_directory(folder / "train")) return {folder, std::nullopt};
  const auto has_folders = [](const fs::path& path) { return !list_folder(path, is_image_name).folders.empty(); };
  // Pictures of trains are a class, not a split.
  if (!has_folders(folder / "train")) return {folder, std::nullopt};
  for (const char* name : {"val", "valid", "validation", "test"}) {
    if (fs::is_directory(folder / name) && has_folders(folder / name)) return {folder / "train", folder / name};
  }
  return {folder / "train", std::nullopt};
}

std::vector<std::string> find_classes(const fs::path& folder) {
  std::vector<std::string> classes;
  for (const std::string& inner : list_folder(folder, is_image_name).folders) {
    if (!walk_folder(inner, is_image_name).files.empty()) classes.push_back(fs::path(inner).filename());
  }
  return classes;
}

SampleSource classified_images(const fs::path& folder, const std::vector<std::string>& classes, int64_t side,
                               ImageDepth& depth) {
  internal::require_side(side);
  std::vector<std::string> files;
  std::vector<int64_t> labels;
  const Listing top = list_folder(folder, is_image_name);
  top.warn_of_faults();
  for (const std::string& inner : top.folders) {
    const Listing found = walk_folder(inner, is_image_name);
    found.warn_of_faults();
    const auto known = std::find(classes.begin(), classes.end(), fs::path(inner).filename().string());
    require(known != classes.end() || found.files.empty(), inner, " is not among the classes of the training images");
    files.insert(files.end(), found.files.begin(), found.files.end());
    labels.resize(files.size(), known - classes.begin());
  }
  const auto colours = std::make_shared<ColourReader>(files, depth);
  return {files,
          [files, labels, side, colours](int64_t index, StepRandom* random) {
            const auto choose = [&](const Image& sides) {
              return random != nullptr ? random_crop(sides, *random) : central_crop(sides);
            };
            const ImagePart part = colours->read(files[static_cast<size_t>(index)], choose, side);
            return Sample{resize(part.image, part.crop, side), {labels[static_cast<size_t>(index)]}};
          },
          [files, labels, colours] { return digest_of(colours->scale() + absl::StrJoin(labels, " "), files); }};
}

}  // namespace remat::data
