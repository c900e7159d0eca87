#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <mutex>
#include <set>

#include <remat/loaders/batch_workers.h>
#include <remat/loaders/fingerprint.h>
#include <remat/loaders/order.h>

namespace remat::data {

struct SampleSource {
  std::vector<std::string> names;
  // With no generator, the sample as it is tested. It throws Error if a file cannot be read. Threads call it at
  // once.
  std::function<Sample(int64_t index, StepRandom* random)> read;
  std::function<DataDigest()> digest{};  // null without files
};

// A quarter of the image or more, nearly square, and mirrored half of the time.
Crop random_crop(const Image& image, StepRandom& random);

// Decodes batches on worker threads, ahead of their use. They come on the CPU, as bytes [N, 3, H, W]; or, if an image
// has 16 bits, as floats on the same scale.
class ImageLoader {
 public:
  ImageLoader(SampleSource source, int64_t batch_size, uint64_t seed = 0, const ArgumentNames& names = {},
              Share share = {});

  int64_t size() const { return std::ssize(source_.names); }
  // Tells one data set from another by its names, wherever it lies.
  std::string fingerprint() const;
  const std::function<DataDigest()>& digest() const { return source_.digest; }
  int64_t steps_per_epoch() { return order().steps_per_epoch(); }

  // It depends on the seed and the step alone, and steps may come in any order. An unreadable sample is named once, and
  // the next one takes its place.
  Batch training_batch(int64_t step);
  // From sample `first` on, in order, without the unreadable ones; undefined tensors if that leaves none.
  Batch test_batch(int64_t first);
  // How long those two have waited for the workers, in all.
  double seconds_waited() const { return waited_.count(); }

 private:
  using Order = internal::BatchWorkers::Order;
  using Coming = std::map<int64_t, Order>;

  ShuffledBatches& order();
  Batch take(Coming& coming, int64_t wanted, int64_t stride, int64_t end,
             const std::function<Order(int64_t)>& order_at);
  std::optional<Sample> try_read(int64_t index, StepRandom* random);
  Sample read_this_or_next(int64_t index, const StepRandom& random);

  SampleSource source_;
  int64_t batch_size_;
  uint64_t seed_;
  ArgumentNames names_;
  Share share_;
  std::optional<ShuffledBatches> order_;
  std::mutex mutex_;
  std::set<int64_t> unreadable_;
  std::chrono::duration<double> waited_{};
  internal::BatchWorkers workers_;  // after all that they use
  Coming training_batches_;         // by step
  Coming test_batches_;             // by first sample
};

// Moves a loader's batch, and scales its bytes by ImageNet's mean and deviation, as published weights expect.
class ImageNormalizer {
 public:
  ImageNormalizer(Device device, DType dtype);
  Batch operator()(const Batch& bytes) const;

 private:
  Tensor mean_;
  Tensor deviation_;
  DType dtype_;
};

}  // namespace remat::data
