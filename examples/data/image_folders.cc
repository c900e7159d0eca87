#include "data/image_folders.h"

#include <algorithm>
#include <iostream>

#include "command_line.h"

namespace examples {
namespace {

namespace fs = std::filesystem;

bool is_hidden(const fs::path& path) {
  return path.filename().string().starts_with('.') || path.filename() == "__MACOSX";
}

// Sorted, since the order in a folder differs from disk to disk.
std::vector<std::string> images_under(const fs::path& folder) {
  std::vector<std::string> files;
  for (fs::recursive_directory_iterator entry(folder, fs::directory_options::skip_permission_denied), end; entry != end;
       ++entry) {
    std::error_code ignored;
    if (is_hidden(entry->path())) {
      entry.disable_recursion_pending();
    } else if (is_image_name(entry->path()) && (entry->is_regular_file(ignored) || !entry->exists(ignored))) {
      files.push_back(entry->path());
    }
  }
  std::sort(files.begin(), files.end());
  return files;
}

// The middle seven eighths of the shorter side, as ImageNet models are tested.
Crop central_crop(const Image& image) {
  const double side = 0.875 * static_cast<double>(std::min(image.height, image.width));
  const double height = side / static_cast<double>(image.height);
  const double width = side / static_cast<double>(image.width);
  return {(1 - height) / 2, (1 - width) / 2, height, width};
}

std::vector<int64_t> mask_labels(const std::string& path, const Crop& crop, int64_t side, int64_t classes) try {
  const Image mask = read_levels(path);
  for (const uint8_t level : mask.bytes) {
    require(classes == 2 || level < classes || level == kUnlabelled, "it has the level ", int{level},
            ", but --classes is ", classes);
  }
  std::vector<int64_t> labels;
  for (const uint8_t level : resize(mask, crop, side).bytes)
    labels.push_back(classes == 2 ? std::min<int64_t>(level, 1) : level);
  return labels;
} catch (const remat::Error& error) {
  throw remat::Error("its mask " + path + ": " + error.what());
}

}  // namespace

Splits find_splits(const fs::path& folder) {
  require(fs::is_directory(folder), "cannot read data from ", folder.string(), ": there is no such folder");
  if (!fs::is_directory(folder / "train")) return {folder, std::nullopt};
  const auto has_folders = [](const fs::path& path) {
    return std::any_of(fs::directory_iterator(path), {}, [](const fs::directory_entry& entry) {
      return entry.is_directory() && !is_hidden(entry.path());
    });
  };
  // Pictures of trains are a class, not a split.
  if (!has_folders(folder / "train")) return {folder, std::nullopt};
  for (const char* name : {"val", "valid", "validation", "test"}) {
    if (fs::is_directory(folder / name) && has_folders(folder / name)) return {folder / "train", folder / name};
  }
  return {folder / "train", std::nullopt};
}

std::vector<std::string> find_classes(const fs::path& folder) {
  std::vector<std::string> classes;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (entry.is_directory() && !is_hidden(entry.path()) && !images_under(entry.path()).empty())
      classes.push_back(entry.path().filename());
  }
  std::sort(classes.begin(), classes.end());
  return classes;
}

SampleSource classified_images(const fs::path& folder, const std::vector<std::string>& classes, int64_t side) {
  std::vector<std::string> files;
  std::vector<int64_t> labels;
  for (const std::string& name : find_classes(folder)) {
    const auto known = std::find(classes.begin(), classes.end(), name);
    require(known != classes.end(), (folder / name).string(), " is not among the classes of the training images");
    for (std::string& file : images_under(folder / name)) files.push_back(std::move(file));
    labels.resize(files.size(), known - classes.begin());
  }
  return {files, [files, labels, side](int64_t index, StepRandom* random) {
            const Image image = read_colours(files[static_cast<size_t>(index)], 2 * side);
            return Sample{resize(image, random != nullptr ? random_crop(image, *random) : central_crop(image), side),
                          {labels[static_cast<size_t>(index)]}};
          }};
}

SampleSource segmented_images(const fs::path& folder, int64_t classes, int64_t side) {
  require(fs::is_directory(folder / "images") && fs::is_directory(folder / "masks"), folder.string(),
          " needs the folders images and masks");
  const auto key = [&](const std::string& file, const char* under) {
    return fs::path(file).lexically_relative(folder / under).replace_extension();
  };
  std::map<fs::path, std::string> by_key;
  for (const std::string& mask : images_under(folder / "masks")) by_key[key(mask, "masks")] = mask;
  std::vector<std::string> images;
  std::vector<std::string> masks;
  for (const std::string& image : images_under(folder / "images")) {
    const auto mask = by_key.find(key(image, "images"));
    if (mask == by_key.end()) {
      std::cerr << "warning: skipping " << image << ": no mask has its name\n";
      continue;
    }
    images.push_back(image);
    masks.push_back(mask->second);
  }
  require(!images.empty(), folder.string(), " has no JPEG or PNG image with a mask of the same name");
  return {
      images, [images, masks, classes, side](int64_t index, StepRandom* random) {
        const Image image = read_colours(images[static_cast<size_t>(index)], 2 * side);
        const Crop crop = random != nullptr ? random_crop(image, *random) : Crop{};
        return Sample{resize(image, crop, side), mask_labels(masks[static_cast<size_t>(index)], crop, side, classes)};
      }};
}

}  // namespace examples
