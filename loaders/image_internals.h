// What the readers of images need beyond image.h.
#pragma once

#include <remat/loaders/image.h>

namespace remat::internal {

// One channel: a PNG's palette index, or the grey level.
data::Image read_levels(const std::filesystem::path& path);
// The words of a 16-bit file. Any other is not decoded, and gives an empty image.
data::Image read_if_16_bits(const std::filesystem::path& path);

// Both are 0 for an image with no words. The bits are 8, 10, 12, 14 or 16, as sensors have.
int highest_word(const data::Image& image);
int bits_in_use(const data::Image& image);

inline constexpr int kUpright = 1;
// EXIF's number for an image whose columns are reversed.
inline constexpr int kMirrored = 2;
// EXIF's number for the way in which the pixels are stored. Nothing if that takes libexif, and the build has none.
std::optional<int> orientation_of(const data::Image& image);
bool swaps_sides(int orientation);
data::Image set_upright(data::Image image, int orientation);

// Throws unless it is from 1 to 16,384.
void require_side(int64_t side);
// Throws unless it lies within the image, and is not empty.
void require_crop(const data::Crop& crop);
// Where a crop of the upright image lies among the stored pixels. The result is not mirrored.
data::Crop crop_as_stored(const data::Crop& upright, int orientation);

}  // namespace remat::internal
