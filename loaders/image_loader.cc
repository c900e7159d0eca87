#include <remat/loaders/image_loader.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <iostream>

#include <remat/base/check.h>
#include <remat/ops/functions.h>
#include <remat/runtime/recording/dry_run.h>

namespace remat::data {
namespace {

constexpr int64_t kStepsAhead = 2;

// [N, side, side, 3].
Tensor stack_images(const std::vector<const Image*>& images) {
  const Dims sizes{std::ssize(images), images[0]->height, images[0]->width, 3};
  if (std::all_of(images.begin(), images.end(), [](const Image* image) { return image->words.empty(); })) {
    std::vector<uint8_t> bytes;
    for (const Image* image : images) bytes.insert(bytes.end(), image->bytes.begin(), image->bytes.end());
    return from_data(bytes.data(), sizes, {.dtype = kUInt8});
  }
  std::vector<float> values;
  for (const Image* image : images) {
    if (image->words.empty()) values.insert(values.end(), image->bytes.begin(), image->bytes.end());
    for (const int word : image->words)
      values.push_back(static_cast<float>(255 * word) / static_cast<float>(image->white));
  }
  return from_data(values.data(), sizes);
}

Batch read_in_parallel(size_t count, const std::function<std::optional<Sample>(size_t)>& read) {
  std::vector<std::optional<Sample>> samples(count);
  std::atomic<size_t> next = 0;
  std::vector<std::future<void>> workers;
  while (workers.size() < std::min<size_t>(count, std::max(1U, std::thread::hardware_concurrency()))) {
    workers.push_back(std::async(std::launch::async, [&] {
      for (size_t i = next++; i < count; i = next++) samples[i] = read(i);
    }));
  }
  for (std::future<void>& worker : workers) worker.get();

  std::vector<const Image*> images;
  std::vector<int64_t> labels;
  for (const std::optional<Sample>& sample : samples) {
    if (!sample) continue;
    images.push_back(&sample->image);
    labels.insert(labels.end(), sample->labels.begin(), sample->labels.end());
  }
  if (images.empty()) return {};
  const int64_t rows = std::ssize(images);
  const int64_t side = images[0]->height;
  return {
      stack_images(images).permute({0, 3, 1, 2}),
      from_data(labels.data(), std::ssize(labels) == rows ? Dims{rows} : Dims{rows, side, side}, {.dtype = kInt64})};
}

}  // namespace

Crop random_crop(const Image& image, StepRandom& random) {
  const double area = random.between(0.25, 1);
  const double stretch =
      std::pow(4.0 / 3, random.between(-1, 1)) * static_cast<double>(image.height) / static_cast<double>(image.width);
  const double height = std::min(1.0, std::sqrt(area / stretch));
  const double width = std::min(1.0, std::sqrt(area * stretch));
  return {random.between(0, 1 - height), random.between(0, 1 - width), height, width, random.below(2) == 1};
}

ImageLoader::ImageLoader(SampleSource source, int64_t batch_size, uint64_t seed, const ArgumentNames& names,
                         Share share)
    : source_(std::move(source)), batch_size_(batch_size), seed_(seed), names_(names), share_(share) {
  internal::require(batch_size > 0, names.batch_size, " must be at least 1, got ", batch_size);
}

std::string ImageLoader::fingerprint() const {
  uint64_t hash = 0;
  for (const std::string& name : source_.names)
    hash = hash_bytes(std::filesystem::path(name).filename().string(), hash);
  return std::to_string(size()) + " images with name hash " + std::to_string(hash);
}

ShuffledBatches& ImageLoader::order() {
  return order_ ? *order_ : order_.emplace(size(), batch_size_, seed_, "training images", names_, share_);
}

Batch ImageLoader::training_batch(int64_t step) {
  if (is_dry_run()) {  // one sample tells the shapes
    const Batch one = read_in_parallel(1, [&](size_t /*i*/) { return read_this_or_next(0, {seed_, step}); });
    const int64_t side = one.images.size(2);
    Dims labels = one.labels.sizes();
    labels[0] = batch_size_;
    return {zeros({batch_size_, side, side, 3}, {.dtype = one.images.dtype()}).permute({0, 3, 1, 2}),
            zeros(labels, {.dtype = kInt64})};
  }
  std::erase_if(coming_, [&](const auto& entry) { return entry.first < step || entry.first > step + kStepsAhead; });
  for (int64_t later = step; later <= step + kStepsAhead; ++later) {
    if (coming_.contains(later)) continue;
    coming_[later] = std::async(std::launch::async, [this, later, indices = order().indices(later)] {
      return read_in_parallel(indices.size(), [&](size_t i) {
        return read_this_or_next(indices[i], {seed_, later, share_.rank * batch_size_ + static_cast<int64_t>(i)});
      });
    });
  }
  return coming_.extract(step).mapped().get();
}

Batch ImageLoader::test_batch(int64_t first) {
  internal::require(first >= 0 && first <= size(), "test_batch: there is no sample ", first, " among ", size());
  return read_in_parallel(static_cast<size_t>(std::min(batch_size_, size() - first)),
                          [&](size_t i) { return try_read(first + static_cast<int64_t>(i), nullptr); });
}

std::optional<Sample> ImageLoader::try_read(int64_t index, StepRandom* random) {
  if (const std::lock_guard lock(mutex_); unreadable_.contains(index)) return std::nullopt;
  try {
    return source_.read(index, random);
  } catch (const Error& error) {
    const std::lock_guard lock(mutex_);
    if (unreadable_.insert(index).second)
      std::cerr << "warning: skipping " + source_.names[static_cast<size_t>(index)] + ": " + error.what() + "\n";
    return std::nullopt;
  }
}

Sample ImageLoader::read_this_or_next(int64_t index, const StepRandom& random) {
  for (int64_t tried = 0; tried < size(); ++tried) {
    StepRandom afresh = random;
    if (std::optional<Sample> sample = try_read((index + tried) % size(), &afresh)) return std::move(*sample);
  }
  throw Error("none of the " + std::to_string(size()) + " images can be read");
}

ImageNormalizer::ImageNormalizer(Device device, DType dtype)
    : mean_((tensor({0.485, 0.456, 0.406}) * 255).view({3, 1, 1}).to(device)),
      deviation_((tensor({0.229, 0.224, 0.225}) * 255).view({3, 1, 1}).to(device)),
      dtype_(dtype) {}

Batch ImageNormalizer::operator()(const Batch& bytes) const {
  if (!bytes.images.defined()) return bytes;
  const Device device = mean_.device();
  return {((bytes.images.to(device) - mean_) / deviation_).to(dtype_), bytes.labels.to(device)};
}

}  // namespace remat::data
