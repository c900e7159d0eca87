#include "data/shapes.h"

#include <algorithm>
#include <array>

namespace examples {
namespace {

Sample draw_shapes(int64_t side, StepRandom random) {
  const auto pixels = static_cast<size_t>(side * side);
  Sample sample{{side, side, 3, std::vector<uint8_t>(3 * pixels)}, std::vector<int64_t>(pixels)};
  for (uint8_t& byte : sample.image.bytes) byte = static_cast<uint8_t>(random.below(96));
  for (int64_t shapes = 1 + random.below(4); shapes > 0; --shapes) {
    const int64_t label = 1 + random.below(2);
    const int64_t radius = side / 12 + random.below(side / 8 + 1);
    const int64_t centre_y = random.below(side);
    const int64_t centre_x = random.below(side);
    const std::array colour{96 + random.below(160), 96 + random.below(160), 96 + random.below(160)};
    for (int64_t y = std::max<int64_t>(centre_y - radius, 0); y < std::min(centre_y + radius + 1, side); ++y) {
      for (int64_t x = std::max<int64_t>(centre_x - radius, 0); x < std::min(centre_x + radius + 1, side); ++x) {
        if (label == 1 && (y - centre_y) * (y - centre_y) + (x - centre_x) * (x - centre_x) > radius * radius) continue;
        sample.labels[static_cast<size_t>(y * side + x)] = label;
        std::copy(colour.begin(), colour.end(), sample.image.bytes.begin() + 3 * (y * side + x));
      }
    }
  }
  return sample;
}

}  // namespace

SampleSource drawn_shapes(int64_t count, int64_t side, uint64_t seed) {
  return {std::vector<std::string>(static_cast<size_t>(count), "shapes"),
          [side, seed](int64_t index, StepRandom* /*random*/) {
            return draw_shapes(side, {seed, index});
          }};
}

}  // namespace examples
