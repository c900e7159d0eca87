// Images with a mask each, which gives every pixel's class.
#pragma once

#include <remat/loaders/image_depth.h>
#include <remat/loaders/image_loader.h>

namespace remat::data {

inline constexpr int64_t kUnlabelled = 255;

// From folder/images and folder/masks, paired by name. A mask's level is the class, and 255 or 65535 means none; with
// two classes, any level above 0 is class 1.
SampleSource segmented_images(const std::filesystem::path& folder, int64_t classes, int64_t side, ImageDepth& depth,
                              const ArgumentNames& names = {});

}  // namespace remat::data
