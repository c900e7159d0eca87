// JPEG and PNG files, and cutting them to size.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace remat::data {

// What an image's file says of it.
struct ImageFile {
  int64_t height = 0;  // as stored, before any shrinking or turning
  int64_t width = 0;
  bool is_lossy = false;
  std::string exif{};  // as JPEG stores it, from "Exif"
};

// Rows of pixels, each of `channels` values.
struct Image {
  int64_t height = 0;
  int64_t width = 0;
  int64_t channels = 0;
  std::vector<uint8_t> bytes{};
  // Only from a 16-bit file: the values as stored. The bytes are these, scaled so that `white` becomes 255.
  std::vector<uint16_t> words{};
  int white = 255;
  ImageFile file{};
};

// A part of an image, in shares of its sides.
struct Crop {
  double top = 0;
  double left = 0;
  double height = 1;
  double width = 1;
  bool mirrored = false;
};

// Some of a file's pixels, and where a crop lies within them.
struct ImagePart {
  Image image;
  Crop crop;
};
// It gets an image with its `file` and that file's sides, but no pixels. An empty one chooses all of the image.
using ChooseCrop = std::function<Crop(const Image&)>;

// By its extension, in any case.
bool is_image_name(const std::filesystem::path& path);

// These go by the content, not the name. They throw on a file that is damaged or has over 2^27 pixels.
// RGB. A large JPEG may come back smaller, with no side below `least_side`. A 16-bit file's white is the highest level
// of `bits` bits, by default of those that it uses.
Image read_colours(const std::filesystem::path& path, int64_t least_side = INT32_MAX, int bits = 0);
// The same, for resize(part.image, part.crop, side). Of a JPEG it decodes little more than that reads, and at a half, a
// quarter or an eighth of the size if the crop then still has `side` pixels each way. The crop has no say in whether a
// file is refused.
ImagePart read_colours(const std::filesystem::path& path, const ChooseCrop& choose, int64_t side, int bits = 0);
// One channel: a PNG's palette index, or the grey level.
Image read_levels(const std::filesystem::path& path);
// The words of a 16-bit file. Any other is not decoded, and gives an empty image.
Image read_if_16_bits(const std::filesystem::path& path);

// Both are 0 for an image with no words. The bits are 8, 10, 12, 14 or 16, as sensors have.
int highest_word(const Image& image);
int bits_in_use(const Image& image);

inline constexpr int kUpright = 1;
// EXIF's number for the way in which the pixels are stored. Nothing if that takes libexif, and the build has none.
std::optional<int> orientation_of(const Image& image);
bool swaps_sides(int orientation);
Image set_upright(Image image, int orientation);

// Throws unless it is from 1 to 16,384.
void require_side(int64_t side);
// To a square, from a crop that lies within the image and is not empty. Colours are filtered; levels take the nearest
// pixel.
Image resize(const Image& image, const Crop& crop, int64_t side);

}  // namespace remat::data
