// Folders of JPEG and PNG files. Other files, and hidden files and folders, are passed over.
#pragma once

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
                               int64_t side);

// From folder/images and folder/masks, paired by name. A mask's level is the class, and 255 means none; with two
// classes, any level above 0 is class 1.
SampleSource segmented_images(const std::filesystem::path& folder, int64_t classes, int64_t side);
inline constexpr int64_t kUnlabelled = 255;

}  // namespace examples
