// What the readers of images need of a crop, beyond image.h.
#pragma once

#include <remat/loaders/image.h>

namespace remat::internal {

// EXIF's number for an image whose columns are reversed.
inline constexpr int kMirrored = 2;

// Throws unless it lies within the image, and is not empty.
void require_crop(const data::Crop& crop);
// Where a crop of the upright image lies among the stored pixels. The result is not mirrored.
data::Crop crop_as_stored(const data::Crop& upright, int orientation);

}  // namespace remat::internal
