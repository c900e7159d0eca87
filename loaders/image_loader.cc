#include <remat/loaders/image_loader.h>

#include <algorithm>
#include <cmath>
#include <iostream>

#include <remat/base/check.h>
#include <remat/ops/functions.h>
#include <remat/runtime/recording/dry_run.h>

namespace remat::data {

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
    hash = internal::hash_bytes(std::filesystem::path(name).filename().string(), hash);
  return std::to_string(size()) + " images with name hash " + std::to_string(hash);
}

ShuffledBatches& ImageLoader::order() {
  return order_ ? *order_ : order_.emplace(size(), batch_size_, seed_, "training images", names_, share_);
}

Batch ImageLoader::training_batch(int64_t step) {
  if (is_dry_run()) {  // one sample tells the shapes
    const Batch one = internal::BatchWorkers::read_now(1, [&](size_t /*i*/) {
      return read_this_or_next(0, {seed_, step});
    });
    const int64_t side = one.images.size(2);
    Dims labels = one.labels.sizes();
    labels[0] = batch_size_;
    return {zeros({batch_size_, side, side, 3}, {.dtype = one.images.dtype()}).permute({0, 3, 1, 2}),
            zeros(labels, {.dtype = kInt64})};
  }
  return take(training_batches_, step, 1, INT64_MAX, [this](int64_t ordered) {
    return workers_.order(
        static_cast<size_t>(batch_size_), [this, ordered, indices = order().indices(ordered)](size_t i) {
          return read_this_or_next(indices[i], {seed_, ordered, share_.rank * batch_size_ + static_cast<int64_t>(i)});
        });
  });
}

Batch ImageLoader::test_batch(int64_t first) {
  internal::require(first >= 0 && first <= size(), "test_batch: there is no sample ", first, " among ", size());
  const auto count_from = [this](int64_t start) { return static_cast<size_t>(std::min(batch_size_, size() - start)); };
  const auto read_from = [this](int64_t start) {
    return [this, start](size_t i) { return try_read(start + static_cast<int64_t>(i), nullptr); };
  };
  if (is_dry_run()) return internal::BatchWorkers::read_now(count_from(first), read_from(first));
  // Ranks take turns at the batches.
  return take(test_batches_, first, std::min(batch_size_, size()) * share_.ranks, size(),
              [&](int64_t start) { return workers_.order(count_from(start), read_from(start)); });
}

// Waits for one batch, having ordered the next ones below `end` too.
Batch ImageLoader::take(Coming& coming, int64_t wanted, int64_t stride, int64_t end,
                        const std::function<Order(int64_t)>& order_at) {
  constexpr size_t kBatchesAhead = 2;
  std::vector<int64_t> keys{wanted};
  while (keys.size() <= kBatchesAhead && keys.back() < end - stride) keys.push_back(keys.back() + stride);
  std::erase_if(coming, [&](const auto& entry) { return std::ranges::count(keys, entry.first) == 0; });
  for (const int64_t key : keys) {
    if (!coming.contains(key)) coming.emplace(key, order_at(key));
  }
  Order order = std::move(coming.extract(wanted).mapped());
  const auto began = std::chrono::steady_clock::now();
  order.batch.wait();
  waited_ += std::chrono::steady_clock::now() - began;
  return order.batch.get();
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
