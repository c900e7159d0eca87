#include <algorithm>
#include <cmath>
#include <limits>

#include <remat/base/check.h>
#include <remat/loaders/image.h>

namespace remat::data {
namespace {

// The source positions that one result position reads.
struct Filter {
  int64_t first;
  std::vector<float> weights;
};

// A triangle that widens as the image shrinks, so that no pixel is skipped.
std::vector<Filter> filters_along(int64_t size, double begin, double share, int64_t side, bool nearest) {
  const double scale = share * static_cast<double>(size) / static_cast<double>(side);
  const double radius = std::max(scale, 1.0);
  std::vector<Filter> filters;
  for (int64_t position = 0; position < side; ++position) {
    const double centre = begin * static_cast<double>(size) + (static_cast<double>(position) + 0.5) * scale;
    if (nearest) {
      filters.push_back({std::min(static_cast<int64_t>(centre), size - 1), {1}});
      continue;
    }
    Filter& filter = filters.emplace_back(Filter{std::max<int64_t>(std::lround(centre - radius), 0), {}});
    float total = 0;
    for (int64_t at = filter.first; at < std::min<int64_t>(std::lround(centre + radius), size); ++at) {
      total += filter.weights.emplace_back(1 - std::abs(static_cast<double>(at) + 0.5 - centre) / radius);
    }
    for (float& weight : filter.weights) weight /= total;
  }
  return filters;
}

template <class Value>
std::vector<Value> resize_values(const std::vector<Value>& values, const Image& image, const Crop& crop, int64_t side) {
  if (values.empty()) return {};
  const int64_t channels = image.channels;
  std::vector<Filter> columns = filters_along(image.width, crop.left, crop.width, side, channels == 1);
  const int64_t begin = columns.front().first * channels;
  std::vector<float> line(
      static_cast<size_t>((columns.back().first + std::ssize(columns.back().weights)) * channels - begin));
  if (crop.mirrored) std::reverse(columns.begin(), columns.end());
  std::vector<Value> result(static_cast<size_t>(side * side * channels));
  Value* out = result.data();
  for (const Filter& row : filters_along(image.height, crop.top, crop.height, side, channels == 1)) {
    std::fill(line.begin(), line.end(), 0.F);
    const Value* source = values.data() + row.first * image.width * channels + begin;
    for (const float weight : row.weights) {
      for (size_t i = 0; i < line.size(); ++i) line[i] += weight * static_cast<float>(source[i]);
      source += image.width * channels;
    }
    for (const Filter& column : columns) {
      for (int64_t channel = 0; channel < channels; ++channel) {
        const float* value = line.data() + column.first * channels - begin + channel;
        float total = 0.5F;
        for (int64_t i = 0; i < std::ssize(column.weights); ++i)
          total += column.weights[static_cast<size_t>(i)] * value[i * channels];
        *out++ = static_cast<Value>(std::clamp<float>(total, 0, std::numeric_limits<Value>::max()));
      }
    }
  }
  return result;
}

}  // namespace

void require_side(int64_t side) {
  internal::require(side >= 1 && side <= 16384, "an image's side must be from 1 to 16384, got ", side);
}

Image resize(const Image& image, const Crop& crop, int64_t side) {
  require_side(side);
  return {side,
          side,
          image.channels,
          resize_values(image.bytes, image, crop, side),
          resize_values(image.words, image, crop, side),
          image.white};
}

}  // namespace remat::data
