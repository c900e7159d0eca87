// The loader's workers, on samples that need no files.
#include <latch>
#include <thread>

#include <remat/loaders.h>
#include "support/device_test.h"

namespace remat::testing {
namespace {

using Read = decltype(data::SampleSource::read);

// Its label is its index, and its pixels tell its random numbers.
data::Sample numbered_sample(int64_t index, data::StepRandom* random) {
  const auto level = static_cast<uint8_t>(random != nullptr ? random->below(256) : 0);
  return {{2, 2, 3, std::vector<uint8_t>(12, level)}, {index}};
}

data::SampleSource source_of(size_t count, Read read = numbered_sample) {
  return {std::vector<std::string>(count, "sample"), std::move(read)};
}

std::vector<std::string> bits_of(const data::Batch& batch) { return bits({batch.images, batch.labels}); }

TEST(LoaderThreads, ABatchDoesNotDependOnEarlierOnes) {
  data::ImageLoader unbroken(source_of(20), 6, 7);
  std::vector<std::vector<std::string>> batches;
  for (int64_t step = 0; step < 10; ++step) batches.push_back(bits_of(unbroken.training_batch(step)));
  EXPECT_NE(batches[0], batches[1]);
  data::ImageLoader resumed(source_of(20), 6, 7);
  for (const int64_t step : {5, 6, 2, 9, 9, 0, 1}) {
    EXPECT_EQ(bits_of(resumed.training_batch(step)), batches[step]) << step;
    resumed.test_batch(step);
  }
}

TEST(LoaderThreads, TestBatchesHoldEachSampleInOrder) {
  data::ImageLoader loader(source_of(7), 3);
  Floats labels;
  for (int64_t first = 0; first < 7; first += 3)
    std::ranges::copy(floats(loader.test_batch(first).labels), std::back_inserter(labels));
  EXPECT_EQ(labels, (Floats{0, 1, 2, 3, 4, 5, 6}));
  EXPECT_FALSE(loader.test_batch(7).images.defined());
}

TEST(LoaderThreads, LaterBatchesAreReadBeforeTheyAreAskedFor) {
  std::latch unread(12);
  data::ImageLoader loader(source_of(12,
                                     [&](int64_t index, data::StepRandom* random) {
                                       unread.count_down();
                                       return numbered_sample(index, random);
                                     }),
                           4);
  loader.training_batch(0);
  for (int tries = 0; tries < 10000 && !unread.try_wait(); ++tries)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  EXPECT_TRUE(unread.try_wait());
}

TEST(LoaderThreads, AReadersOwnExceptionReachesTheCallerOfItsBatch) {
  data::ImageLoader loader(source_of(6,
                                     [](int64_t index, data::StepRandom* random) {
                                       if (index == 2 || index == 3) throw std::out_of_range("the reader's own");
                                       return numbered_sample(index, random);
                                     }),
                           2);
  EXPECT_EQ(floats(loader.test_batch(0).labels), (Floats{0, 1}));
  EXPECT_THROW(loader.test_batch(2), std::out_of_range);
  EXPECT_EQ(floats(loader.test_batch(4).labels), (Floats{4, 5}));
}

TEST(LoaderThreads, SamplesThatDoNotFitTogetherAreRefused) {
  const auto batch_with_second = [](const data::Sample& second) {
    const Read read = [&](int64_t index, data::StepRandom* random) {
      return index == 1 ? second : numbered_sample(index, random);
    };
    data::ImageLoader(source_of(2, read), 2).test_batch(0);
  };
  EXPECT_ERROR(batch_with_second({{1, 1, 3, {0, 0, 0}}, {0}}), "squares of one size", "1 x 1 pixels");
  EXPECT_ERROR(batch_with_second({{2, 2, 3, {0, 0, 0}}, {0}}), "3 values");
  EXPECT_ERROR(batch_with_second({{2, 2, 3, std::vector<uint8_t>(12)}, {0, 0, 0, 0}}), "one label", "has 4");
}

}  // namespace
}  // namespace remat::testing
