#include <remat/loaders/colour_reader.h>

#include <remat/runtime/recording/dry_run.h>

#include <algorithm>

#include <remat/base/check.h>
#include <remat/loaders/image_internals.h>

namespace remat::data {

using internal::concat;
using internal::require;

namespace {

// 0 if none of them has 16 bits.
int bits_in_sample(const std::vector<std::string>& files) {
  constexpr size_t kMostSampled = 32;
  const size_t count = std::min(kMostSampled, files.size());
  int bits = 0;
  for (size_t i = 0; i < count && bits < 16; ++i) {
    try {
      bits = std::max(bits, internal::bits_in_use(internal::read_if_16_bits(files[i * files.size() / count])));
    } catch (const Error&) {
      continue;  // the loader names an unreadable file when it comes to it
    }
  }
  return bits;
}

}  // namespace

ImageDepth::ImageDepth(int64_t given_bits, const ArgumentNames& names)
    : bits(static_cast<int>(given_bits)), argument_name(names.bits) {
  require(given_bits == 0 || (given_bits >= 8 && given_bits <= 16), names.bits, " must be from 8 to 16, or 0");
}

ColourReader::ColourReader(const std::vector<std::string>& files, ImageDepth& depth) : bits_name_(depth.argument_name) {
  if (depth.bits == 0 && !is_dry_run()) {  // a dry run has no use for the values
    depth.bits = bits_in_sample(files);
    depth.was_measured = depth.bits > 0;
  }
  if (depth.bits == 0) depth.bits = 16;
  bits_ = depth.bits;
}

ImagePart ColourReader::read(const std::string& path, const ChooseCrop& choose, int64_t side) {
  ImagePart part = read_colours(path, choose, side, bits_);
  const Image& image = part.image;
  if (const int highest = internal::highest_word(image); highest > image.white) {
    too_bright_.add(concat(path, " has the level ", highest, ", brighter than the white of ", bits_, " bits; give ",
                           bits_name_, " ", internal::bits_in_use(image)));
  }
  return part;
}

}  // namespace remat::data
