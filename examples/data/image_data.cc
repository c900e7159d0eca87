#include "data/image_data.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <iostream>
#include <numeric>

namespace examples {
namespace {

constexpr int64_t kLargestShift = 2;

}  // namespace

void announce(const ImageDepth& depth) {
  if (depth.was_measured) std::cout << "The 16-bit images use " << depth.bits << " bits; --image-bits overrides that\n";
}

Batch synthetic_batch(const remat::Dims& sizes, int64_t classes) {
  return {remat::randn({sizes[0], sizes[2], sizes[3], sizes[1]}).permute({0, 3, 1, 2}),
          remat::randint(classes, sizes[0])};
}

GreyImages::GreyImages(const std::string& folder, remat::data::Split split) {
  const remat::data::LabelledImages data = remat::data::read_mnist(folder, split);
  height_ = data.images.size(2);
  width_ = data.images.size(3);
  pixels_ = data.images.to_vector<uint8_t>();
  labels_ = data.labels.to_vector<int64_t>();
}

int64_t GreyImages::classes() const { return *std::max_element(labels_.begin(), labels_.end()) + 1; }

std::string GreyImages::fingerprint() const {
  return std::to_string(size()) + " images with pixel sum " +
         std::to_string(std::accumulate(pixels_.begin(), pixels_.end(), int64_t{0}));
}

DataDigest GreyImages::digest() const {
  return digest_of(std::to_string(width_) + " wide " +
                   absl::StrJoin(labels_, " ").append(pixels_.begin(), pixels_.end()));
}

Batch GreyImages::shifted_batch(const std::vector<int64_t>& indices, StepRandom random) const {
  const auto shift = [&] { return random.below(2 * kLargestShift + 1) - kLargestShift; };
  std::vector<Pick> picks;
  picks.reserve(indices.size());
  for (const int64_t index : indices) picks.push_back({index, shift(), shift(), random.below(2) == 1});
  return assemble(picks);
}

Batch GreyImages::test_batch(int64_t first, int64_t count) const {
  std::vector<Pick> picks;
  for (int64_t index = first; index < std::min(size(), first + count); ++index) picks.push_back({index});
  return assemble(picks);
}

Batch GreyImages::assemble(const std::vector<Pick>& picks) const {
  std::vector<float> images(picks.size() * static_cast<size_t>(height_ * width_));
  std::vector<int64_t> labels;
  float* out = images.data();
  for (const Pick& pick : picks) {
    labels.push_back(labels_[static_cast<size_t>(pick.index)]);
    const uint8_t* image = pixels_.data() + pick.index * height_ * width_;
    for (int64_t y = -pick.down; y < height_ - pick.down; ++y) {
      for (int64_t column = 0; column < width_; ++column) {
        const int64_t x = (pick.mirrored ? width_ - 1 - column : column) - pick.right;
        const bool inside = y >= 0 && y < height_ && x >= 0 && x < width_;
        *out++ = inside ? static_cast<float>(image[y * width_ + x]) / 255 : 0;
      }
    }
  }
  return {remat::from_data(images.data(), {static_cast<int64_t>(picks.size()), 1, height_, width_}),
          remat::tensor(labels)};
}

}  // namespace examples
