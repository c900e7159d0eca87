#include "data/colour_reader.h"

#include <remat/runtime/forecast.h>

#include <algorithm>

#include "command_line.h"

namespace examples {
namespace {

// 0 if none of them has 16 bits.
int bits_in_sample(const std::vector<std::string>& files) {
  constexpr size_t kMostSampled = 32;
  const size_t count = std::min(kMostSampled, files.size());
  int bits = 0;
  for (size_t i = 0; i < count && bits < 16; ++i) {
    try {
      bits = std::max(bits, bits_in_use(read_if_16_bits(files[i * files.size() / count])));
    } catch (const remat::Error&) {
      continue;  // the loader names an unreadable file when it comes to it
    }
  }
  return bits;
}

}  // namespace

ImageDepth::ImageDepth(int64_t given_bits) : bits(static_cast<int>(given_bits)) {
  require(given_bits == 0 || (given_bits >= 8 && given_bits <= 16), "--image-bits must be from 8 to 16, or 0");
}

ColourReader::ColourReader(const std::vector<std::string>& files, ImageDepth& depth) {
  if (depth.bits == 0 && !remat::is_dry_run()) {  // a dry run has no use for the values
    depth.bits = bits_in_sample(files);
    if (depth.bits > 0) std::cout << "The 16-bit images use " << depth.bits << " bits; --image-bits overrides that\n";
  }
  if (depth.bits == 0) depth.bits = 16;
  bits_ = depth.bits;
}

Image ColourReader::read(const std::string& path, int64_t least_side) {
  Image image = read_colours(path, least_side, bits_);
  if (const int highest = highest_word(image); highest > image.white) {
    too_bright_.add(remat::internal::concat(path, " has the level ", highest, ", brighter than the white of ", bits_,
                                            " bits; give --image-bits ", bits_in_use(image)));
  }
  return image;
}

}  // namespace examples
