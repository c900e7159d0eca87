#include <algorithm>
#include <memory>

#include <remat/loaders/image_internals.h>

#if REMAT_WITH_EXIF
#include <libexif/exif-data.h>
#endif

namespace remat::internal {

using data::Crop;
using data::Image;

namespace {

// EXIF numbers the ways in which an image may be stored from 1 to 8. These steps, in this order, set each upright.
struct Turn {
  bool reverse_rows;
  bool reverse_columns;
  bool transpose;
};

Turn turn_for(int orientation) {
  const auto is_among = [&](std::initializer_list<int> all) {
    return std::count(all.begin(), all.end(), orientation) > 0;
  };
  return {is_among({3, 4, 6, 7}), is_among({2, 3, 7, 8}), is_among({5, 6, 7, 8})};
}

template <class Value>
std::vector<Value> turn_values(const std::vector<Value>& values, const Image& image, const Turn& turn) {
  if (values.empty()) return {};
  std::vector<Value> result(values.size());
  for (int64_t row = 0; row < image.height; ++row) {
    const int64_t y = turn.reverse_rows ? image.height - 1 - row : row;
    for (int64_t column = 0; column < image.width; ++column) {
      const int64_t x = turn.reverse_columns ? image.width - 1 - column : column;
      const int64_t target = turn.transpose ? x * image.height + y : y * image.width + x;
      std::copy_n(values.begin() + (row * image.width + column) * image.channels, image.channels,
                  result.begin() + target * image.channels);
    }
  }
  return result;
}

}  // namespace

std::optional<int> orientation_of(const Image& image) {
  if (image.file.exif.empty()) return kUpright;
#if REMAT_WITH_EXIF
  const std::unique_ptr<ExifData, void (*)(ExifData*)> data(
      exif_data_new_from_data(reinterpret_cast<const unsigned char*>(image.file.exif.data()),
                              static_cast<unsigned>(image.file.exif.size())),
      exif_data_unref);
  const ExifEntry* entry = data ? exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
  if (entry == nullptr || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) return kUpright;
  return exif_get_short(entry->data, exif_data_get_byte_order(data.get()));
#else
  return std::nullopt;
#endif
}

bool swaps_sides(int orientation) { return turn_for(orientation).transpose; }

Image set_upright(Image image, int orientation) {
  if (orientation == kUpright) return image;
  const Turn turn = turn_for(orientation);
  image.bytes = turn_values(image.bytes, image, turn);
  image.words = turn_values(image.words, image, turn);
  if (turn.transpose) std::swap(image.height, image.width);
  return image;
}

Crop crop_as_stored(const Crop& upright, int orientation) {
  const Turn turn = turn_for(orientation);
  Crop crop = turn.transpose ? Crop{upright.left, upright.top, upright.width, upright.height}
                             : Crop{upright.top, upright.left, upright.height, upright.width};
  if (turn.reverse_rows) crop.top = 1 - crop.top - crop.height;
  if (turn.reverse_columns) crop.left = 1 - crop.left - crop.width;
  return crop;
}

}  // namespace remat::internal
