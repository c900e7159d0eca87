#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <span>

#include <remat/base/check.h>
#include <remat/base/vectors.h>
#include <remat/loaders/image_internals.h>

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
    weights_.assign(static_cast<size_t>(side * taps_), 1);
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
  std::span<const float> weights(int64_t position) const {
    return std::span(weights_).subspan(position * taps_, taps_);
  }

 private:
  int64_t taps_;
  std::vector<int64_t> firsts_;
  std::vector<float> weights_;
};

// A pixel's channels are filtered as one vector. Its spare lanes take values of the next pixel, which overwrites them.
constexpr int64_t kLanes = 4;
using Lanes = float __attribute__((vector_size(kLanes * sizeof(float))));

// Rows of the result whose columns are blended together, so that they share the weights and the loop's overhead.
constexpr int64_t kRowsAtOnce = 4;

// Two source rows in each pass over the line.
template <class Value>
void blend_rows(const Value* source, int64_t row_step, std::span<const float> weights, float* line, int64_t values) {
  for (size_t tap = 0; tap < weights.size(); tap += 2, source += 2 * row_step) {
    const bool is_pair = tap + 1 < weights.size();
    const Value* next = is_pair ? source + row_step : source;
    const float weight = weights[tap];
    const float next_weight = is_pair ? weights[tap + 1] : 0;
    for (int64_t i = 0; i < values; ++i) {
      const float before = tap == 0 ? 0 : line[i];
      line[i] = before + weight * static_cast<float>(source[i]) + next_weight * static_cast<float>(next[i]);
    }
  }
}

// One pixel of each row.
void blend_columns(const float* lines, int64_t line_step, int64_t channels, std::span<const float> weights, float* rows,
                   int64_t row_step) {
  std::array<Lanes, kRowsAtOnce> totals;
  totals.fill(Lanes{} + 0.5F);  // so that cutting off the fraction rounds
  for (const float weight : weights) {
    for (int64_t row = 0; row < kRowsAtOnce; ++row) {
      Lanes lanes;
      std::memcpy(&lanes, lines + row * line_step, sizeof lanes);
      totals[row] += weight * lanes;
    }
    lines += channels;
  }
  for (int64_t row = 0; row < kRowsAtOnce; ++row) std::memcpy(rows + row * row_step, &totals[row], sizeof(Lanes));
}

// Each row of the result is a blend of source rows, whose columns are then blended.
template <class Value>
std::vector<Value> resize_values(const std::vector<Value>& values, const Image& image, const Crop& crop, int64_t side) {
  if (values.empty()) return {};
  const int64_t channels = image.channels;
  const Filters rows(image.height, crop.top, crop.height, side, channels == 1);
  const Filters columns(image.width, crop.left, crop.width, side, channels == 1);
  const int64_t left = columns.first(0);
  const int64_t line_values = (columns.first(side - 1) + columns.taps() - left) * channels;
  const int64_t line_step = line_values + kLanes;
  const int64_t row_values = side * channels;
  const int64_t row_step = row_values + kLanes;
  std::vector<float> lines(kRowsAtOnce * line_step);
  std::vector<float> blended(kRowsAtOnce * row_step);
  std::vector<Value> result(side * row_values);
  for (int64_t top = 0; top < side; top += kRowsAtOnce) {
    const int64_t count = std::min(kRowsAtOnce, side - top);
    for (int64_t row = 0; row < count; ++row) {
      blend_rows(&values[(rows.first(top + row) * image.width + left) * channels], image.width * channels,
                 rows.weights(top + row), &lines[row * line_step], line_values);
    }
    for (int64_t x = 0; x < side; ++x) {
      const int64_t column = crop.mirrored ? side - 1 - x : x;
      blend_columns(&lines[(columns.first(column) - left) * channels], line_step, channels, columns.weights(column),
                    &blended[x * channels], row_step);
    }
    for (int64_t row = 0; row < count; ++row) {
      const float* first = &blended[row * row_step];
      std::transform(first, first + row_values, &result[(top + row) * row_values], [](float value) {
        return static_cast<Value>(std::min<int>(static_cast<int>(value), std::numeric_limits<Value>::max()));
      });
    }
  }
  return result;
}

}  // namespace

Image resize(const Image& image, const Crop& crop, int64_t side) {
  internal::require_side(side);
  internal::require_crop(crop);
  internal::require(image.channels <= kLanes, "resize takes at most 4 channels, got ", image.channels);
  auto bytes = internal::with_widest_vectors([&] { return resize_values(image.bytes, image, crop, side); });
  return {side, side, image.channels, std::move(bytes), resize_values(image.words, image, crop, side), image.white};
}

}  // namespace remat::data

void remat::internal::require_side(int64_t side) {
  require(side >= 1 && side <= 16384, "an image's side must be from 1 to 16384, got ", side);
}

void remat::internal::require_crop(const data::Crop& crop) {
  constexpr double kRounding = 1e-9;
  const auto fits = [](double begin, double share) {
    return begin >= -kRounding && share > 0 && begin + share <= 1 + kRounding;
  };
  require(fits(crop.top, crop.height) && fits(crop.left, crop.width),
          "a crop must lie within its image, but it has top ", crop.top, ", left ", crop.left, ", height ", crop.height,
          " and width ", crop.width, ", in shares of the sides");
}
