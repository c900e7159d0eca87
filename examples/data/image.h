// JPEG and PNG files, and cutting them to size.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace examples {

// Rows of pixels, each of `channels` bytes.
struct Image {
  int64_t height = 0;
  int64_t width = 0;
  int64_t channels = 0;
  std::vector<uint8_t> bytes{};
};

// By its extension, in any case.
bool is_image_name(const std::filesystem::path& path);

// Both go by the content, not the name. They throw on a file that is damaged or has over 2^27 pixels.
// RGB. A large JPEG may come back smaller, with no side below `least_side`.
Image read_colours(const std::filesystem::path& path, int64_t least_side = INT32_MAX);
// One channel: a PNG's palette index, or the grey level.
Image read_levels(const std::filesystem::path& path);

// A part of an image, in shares of its sides.
struct Crop {
  double top = 0;
  double left = 0;
  double height = 1;
  double width = 1;
  bool mirrored = false;
};

// To a square. Colours are filtered; levels take the nearest pixel.
Image resize(const Image& image, const Crop& crop, int64_t side);

}  // namespace examples
