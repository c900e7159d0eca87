// JPEG and PNG files, and cutting them to size.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace remat::internal {

// What an image's file says of it.
struct ImageFile {
  int64_t height = 0;  // as stored, before any shrinking or turning
  int64_t width = 0;
  bool is_lossy = false;
  std::string exif{};  // as JPEG stores it, from "Exif"
};

}  // namespace remat::internal

namespace remat::data {

// Rows of pixels, each of `channels` values.
struct Image {
  int64_t height = 0;
  int64_t width = 0;
  int64_t channels = 0;
  std::vector<uint8_t> bytes{};
  // Only from a 16-bit file: the values as stored. The bytes are these, scaled so that `white` becomes 255.
  std::vector<uint16_t> words{};
  int white = 255;
  internal::ImageFile file{};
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

// To a square of 1 to 16,384 pixels a side, from a crop that lies within the image and is not empty. Colours are
// filtered; levels take the nearest pixel.
Image resize(const Image& image, const Crop& crop, int64_t side);

}  // namespace remat::data
