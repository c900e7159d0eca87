#include <remat/loaders/batch_workers.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include <remat/base/check.h>
#include <remat/ops/functions.h>
#include <remat/runtime/tensor/transfer.h>

namespace remat::internal {
namespace {

void require_like_first(const data::Sample& sample, const data::Sample& first) {
  const data::Image& image = sample.image;
  const int64_t side = first.image.height;
  const auto values = static_cast<int64_t>(image.words.empty() ? image.bytes.size() : image.words.size());
  require(image.height == side && image.width == side && image.channels == 3 && values == side * side * 3,
          "the images of a batch must be RGB squares of one size, but its first has the height ", side,
          ", and one has ", image.width, " x ", image.height, " pixels, ", image.channels, " channels and ", values,
          " values");
  const int64_t labels = std::ssize(sample.labels);
  require((labels == 1 || labels == side * side) && labels == std::ssize(first.labels),
          "the samples of a batch must all have one label, or all one for each pixel, but one has ", labels,
          " and its first has ", first.labels.size());
}

// [N, side, side, 3].
Tensor stack_images(const std::vector<const data::Image*>& images) {
  const Dims sizes{std::ssize(images), images[0]->height, images[0]->width, 3};
  if (std::ranges::all_of(images, [](const data::Image* image) { return image->words.empty(); })) {
    std::vector<const void*> pieces(images.size());
    std::ranges::transform(images, pieces.begin(), [](const data::Image* image) { return image->bytes.data(); });
    return upload_pieces(kCPU, contiguous_spec(sizes, kUInt8), pieces);
  }
  std::vector<float> values;
  for (const data::Image* image : images) {
    if (image->words.empty()) values.insert(values.end(), image->bytes.begin(), image->bytes.end());
    for (const int word : image->words)
      values.push_back(static_cast<float>(255 * word) / static_cast<float>(image->white));
  }
  return from_data(values.data(), sizes);
}

data::Batch stack(const std::vector<std::optional<data::Sample>>& samples) {
  const data::Sample* first = nullptr;
  std::vector<const data::Image*> images;
  std::vector<int64_t> labels;
  for (const std::optional<data::Sample>& sample : samples) {
    if (!sample) continue;
    if (first == nullptr) first = &*sample;
    require_like_first(*sample, *first);
    images.push_back(&sample->image);
    labels.insert(labels.end(), sample->labels.begin(), sample->labels.end());
  }
  if (first == nullptr) return {};
  const int64_t rows = std::ssize(images);
  const int64_t side = first->image.height;
  return {stack_images(images).permute({0, 3, 1, 2}),
          from_data(labels.data(), first->labels.size() == 1 ? Dims{rows} : Dims{rows, side, side}, {.dtype = kInt64})};
}

}  // namespace

struct BatchWorkers::Work {
  Work(size_t count, Read read_sample) : read(std::move(read_sample)), samples(count), missing(count) {}

  Read read;
  std::vector<std::optional<data::Sample>> samples;
  std::atomic<size_t> missing;  // a sample that throws stays missing
  std::atomic<bool> has_failed = false;
  std::promise<data::Batch> batch;
};

BatchWorkers::Order BatchWorkers::order(size_t count, Read read) {
  const auto work = std::make_shared<Work>(count, std::move(read));
  Order order{work->batch.get_future(), work};
  if (count == 0) work->batch.set_value({});
  for (size_t place = 0; place < count; ++place) {
    pool_.add([place, wanted = std::weak_ptr(work)] {
      if (const std::shared_ptr<Work> held = wanted.lock()) read_one(*held, place);
    });
  }
  return order;
}

data::Batch BatchWorkers::read_now(size_t count, const Read& read) {
  std::vector<std::optional<data::Sample>> samples(count);
  for (size_t place = 0; place < count; ++place) samples[place] = read(place);
  return stack(samples);
}

void BatchWorkers::read_one(Work& work, size_t place) try {
  if (work.has_failed) return;
  work.samples[place] = work.read(place);
  if (--work.missing == 0) work.batch.set_value(stack(std::exchange(work.samples, {})));
} catch (...) {
  if (!work.has_failed.exchange(true)) work.batch.set_exception(std::current_exception());
}

}  // namespace remat::internal
