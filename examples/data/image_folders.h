// Folders of JPEG and PNG files. Other files, and hidden files and folders, are passed over.
#pragma once

#include "data/colour_reader.h"
#include "data/image_loader.h"

namespace examples {

// A folder is the training set, unless it has a `train` folder; then `val` or `test` may lie beside that.
struct Splits {
  std::filesystem::path train;
  std::optional<std::filesystem::path> test;
};
Splits find_splits(const std::filesystem::path& folder);

// The names of the folders that hold images, sorted as torchvision does.
std::vector<std::string> find_classes(const std::filesystem::path& folder);
SampleSource classified_images(const std::filesystem::path& folder, const std::vector<std::string>& classes,
                               int64_t side, ImageDepth& depth);

}  // namespace examples
