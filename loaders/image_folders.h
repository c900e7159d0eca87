// Folders of JPEG and PNG files. Other files, and hidden files and folders, are passed over.
#pragma once

#include <remat/loaders/image_depth.h>
#include <remat/loaders/image_loader.h>

namespace remat::data {

// A folder is the training set, unless it has a `train` folder; then `val` or `test` may lie beside that.
struct Splits {
  std::filesystem::path train;
  std::optional<std::filesystem::path> test;
};
Splits find_splits(const std::filesystem::path& folder);

// The names of the folders that hold images, sorted as torchvision does.
std::vector<std::string> find_classes(const std::filesystem::path& folder);
// Squares of `side` pixels: random crops for training, and the middle for tests. A label is an index into `classes`.
SampleSource classified_images(const std::filesystem::path& folder, const std::vector<std::string>& classes,
                               int64_t side, ImageDepth& depth);

}  // namespace remat::data
