#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <span>

#include <remat/base/check.h>
#include <remat/loaders/image.h>

namespace remat::data {
namespace {

// For each position of the result, the source positions that it reads, and their weights.
class Filters {
 public:
  // A triangle that widens as the image shrinks, so that no pixel is skipped.
  Filters(int64_t size, double begin, double share, int64_t side, bool nearest) {
    const double scale = share * static_cast<double>(size) / static_cast<double>(side);
    const double radius = std::max(scale, 1.0);
    taps_ = nearest ? 1 : std::min(static_cast<int64_t>(std::ceil(2 * radius)), size);
    weights_.resize(static_cast<size_t>(side * taps_), 1);
    for (int64_t position = 0; position < side; ++position) {
      const double centre = begin * static_cast<double>(size) + (static_cast<double>(position) + 0.5) * scale;
      const int64_t wanted = nearest ? static_cast<int64_t>(centre) : std::lround(centre - radius);
      const int64_t first = firsts_.emplace_back(std::clamp<int64_t>(wanted, 0, size - taps_));
      if (nearest) continue;
      const std::span weights(weights_.data() + position * taps_, static_cast<size_t>(taps_));
      float total = 0;
      for (int64_t at = first; float& weight : weights) {
        weight = static_cast<float>(std::max(1 - std::abs(static_cast<double>(at++) + 0.5 - centre) / radius, 0.0));
        total += weight;
      }
      for (float& weight : weights) weight /= total;
    }
  }

  // All positions have as many, some with the weight 0, so that the loops over them are easy to predict.
  int64_t taps() const { return taps_; }
  int64_t first(int64_t position) const { return firsts_[static_cast<size_t>(position)]; }
  const float* weights(int64_t position) const { return weights_.data() + position * taps_; }

 private:
  int64_t taps_;
  std::vector<int64_t> firsts_;
  std::vector<float> weights_;
};

// A pixel's channels are filtered as one vector. Its spare lanes take values of the next pixel, which overwrites them.
constexpr int64_t kLanes = 4;
using Lanes = float __attribute__((vector_size(kLanes * sizeof(float))));

template <class Value>
void blend_rows(const Value* source, int64_t row_step, const float* weights, int64_t taps, std::span<float> line) {
  std::ranges::fill(line, 0.F);
  for (int64_t tap = 0; tap < taps; ++tap, source += row_step) {
    const float weight = weights[tap];
    if (weight == 0) continue;
    for (size_t i = 0; i < line.size(); ++i) line[i] += weight * static_cast<float>(source[i]);
  }
}

// Each row of the result is a blend of source rows, whose columns are then blended.
template <class Value>
std::vector<Value> resize_values(const std::vector<Value>& values, const Image& image, const Crop& crop, int64_t side) {
  if (values.empty()) return {};
  const int64_t channels = image.channels;
  const Filters rows(image.height, crop.top, crop.height, side, channels == 1);
  const Filters columns(image.width, crop.left, crop.width, side, channels == 1);
  const int64_t left = columns.first(0);
  const auto line_values = static_cast<size_t>((columns.first(side - 1) + columns.taps() - left) * channels);
  const auto row_values = static_cast<size_t>(side * channels);
  std::vector<float> line(line_values + kLanes);
  std::vector<float> row(row_values + kLanes);
  std::vector<Value> result(row_values * static_cast<size_t>(side));
  for (int64_t y = 0; y < side; ++y) {
    blend_rows(values.data() + (rows.first(y) * image.width + left) * channels, image.width * channels, rows.weights(y),
               rows.taps(), std::span(line).first(line_values));
    for (int64_t x = 0; x < side; ++x) {
      const int64_t column = crop.mirrored ? side - 1 - x : x;
      const float* pixel = line.data() + (columns.first(column) - left) * channels;
      Lanes total = Lanes{} + 0.5F;  // so that cutting off the fraction rounds
      for (int64_t tap = 0; tap < columns.taps(); ++tap, pixel += channels) {
        Lanes lanes;
        std::memcpy(&lanes, pixel, sizeof lanes);
        total += columns.weights(column)[tap] * lanes;
      }
      std::memcpy(row.data() + x * channels, &total, sizeof total);
    }
    std::transform(row.begin(), row.end() - kLanes, result.begin() + y * side * channels, [](float value) {
      return static_cast<Value>(std::min<int>(static_cast<int>(value), std::numeric_limits<Value>::max()));
    });
  }
  return result;
}

}  // namespace

void require_side(int64_t side) {
  internal::require(side >= 1 && side <= 16384, "an image's side must be from 1 to 16384, got ", side);
}

void require_crop(const Crop& crop) {
  constexpr double kRounding = 1e-9;
  const auto fits = [](double begin, double share) {
    return begin >= -kRounding && share > 0 && begin + share <= 1 + kRounding;
  };
  internal::require(fits(crop.top, crop.height) && fits(crop.left, crop.width),
                    "a crop must lie within its image, but it has top ", crop.top, ", left ", crop.left, ", height ",
                    crop.height, " and width ", crop.width, ", in shares of the sides");
}

Image resize(const Image& image, const Crop& crop, int64_t side) {
  require_side(side);
  require_crop(crop);
  internal::require(image.channels <= kLanes, "resize takes at most 4 channels, got ", image.channels);
  return {side,
          side,
          image.channels,
          resize_values(image.bytes, image, crop, side),
          resize_values(image.words, image, crop, side),
          image.white};
}

}  // namespace remat::data
