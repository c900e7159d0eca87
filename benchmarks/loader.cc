// Prints how many training images a second the loader makes of a folder of class folders, when nothing else runs.
#include <remat/loaders.h>

#include <chrono>
#include <iostream>

#include "common.h"

ABSL_FLAG(std::string, data, "", "a folder of class folders");
ABSL_FLAG(int64_t, image_size, 224, "of the crops");
ABSL_FLAG(int64_t, batch, 256, "images in a batch");
ABSL_FLAG(uint32_t, steps, 20, "batches to time");

namespace {

int benchmark(const std::vector<std::string>& /*arguments*/) {
  using absl::GetFlag;
  using Clock = std::chrono::steady_clock;
  const std::filesystem::path folder = remat::data::find_splits(GetFlag(FLAGS_data)).train;
  remat::data::ImageDepth depth;
  remat::data::ImageLoader loader(
      remat::data::classified_images(folder, remat::data::find_classes(folder), GetFlag(FLAGS_image_size), depth),
      GetFlag(FLAGS_batch));
  // From cold, so that nothing is decoded before the clock starts.
  const Clock::time_point began = Clock::now();
  int64_t images = 0;
  for (int64_t step = 0; step < GetFlag(FLAGS_steps); ++step) images += loader.training_batch(step).labels.numel();
  std::cout << static_cast<double>(images) / std::chrono::duration<double>(Clock::now() - began).count() << '\n';
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  return examples::run_program(argc, argv, {"bench_loader --data DIR: prints images a second.", __FILE__}, benchmark);
}
