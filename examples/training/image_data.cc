#include "training/image_data.h"

#include <algorithm>
#include <numeric>
#include <random>

namespace examples {
namespace {

constexpr int64_t kLargestShift = 2;

// The standard fixes this generator's output, but not that of its distributions or of std::shuffle.
std::mt19937_64 generator_for(uint64_t seed, int purpose, int64_t count) {
  std::seed_seq sequence{seed, seed >> 32U, static_cast<uint64_t>(purpose), static_cast<uint64_t>(count)};
  return std::mt19937_64(sequence);
}

int64_t below(std::mt19937_64& random, int64_t bound) {
  return static_cast<int64_t>(random() % static_cast<uint64_t>(bound));
}

}  // namespace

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

Batch GreyImages::training_batch(int64_t step, int64_t batch_size, uint64_t seed) {
  const int64_t steps_per_epoch = size() / batch_size;
  if (const int64_t epoch = step / steps_per_epoch; epoch != ordered_epoch_) {
    std::mt19937_64 random = generator_for(seed, 0, epoch);
    order_.resize(labels_.size());
    std::iota(order_.begin(), order_.end(), 0);
    for (int64_t i = size() - 1; i > 0; --i) std::iter_swap(order_.begin() + i, order_.begin() + below(random, i + 1));
    ordered_epoch_ = epoch;
  }
  std::mt19937_64 random = generator_for(seed, 1, step);
  const auto shift = [&] { return below(random, 2 * kLargestShift + 1) - kLargestShift; };
  std::vector<Pick> picks;
  for (int64_t i = 0; i < batch_size; ++i) {
    const auto position = static_cast<size_t>(step % steps_per_epoch * batch_size + i);
    picks.push_back({order_[position], shift(), shift(), below(random, 2) == 1});
  }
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
