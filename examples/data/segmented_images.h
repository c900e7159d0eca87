// Images with a mask each, which gives every pixel's class.
#pragma once

#include "data/colour_reader.h"
#include "data/image_loader.h"

namespace examples {

inline constexpr int64_t kUnlabelled = 255;

// From folder/images and folder/masks, paired by name. A mask's level is the class, and 255 or 65535 means none; with
// two classes, any level above 0 is class 1.
SampleSource segmented_images(const std::filesystem::path& folder, int64_t classes, int64_t side, ImageDepth& depth);

}  // namespace examples
