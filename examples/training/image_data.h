#pragma once

#include <remat/remat.h>

#include <string>
#include <vector>

namespace examples {

struct Batch {
  remat::Tensor images;
  remat::Tensor labels;

  // The images travel as `dtype`.
  Batch to(remat::Device device, remat::DType dtype) const { return {images.to(device, dtype), labels.to(device)}; }
};

// Random images and labels from the library's generator, on the CPU and channels-last.
Batch synthetic_batch(const remat::Dims& sizes, int64_t classes);

// One split of a folder in MNIST's layout. A batch depends on its arguments alone, so a step's number is a position in
// the data that a run can resume from.
class GreyImages {
 public:
  GreyImages(const std::string& folder, remat::data::Split split);

  int64_t size() const { return static_cast<int64_t>(labels_.size()); }
  int64_t classes() const;
  // Tells one data set from another.
  std::string fingerprint() const;

  // Shuffled anew each epoch, with each image shifted and perhaps mirrored. A short last batch is left out.
  Batch training_batch(int64_t step, int64_t batch_size, uint64_t seed);
  // In order and unchanged.
  Batch test_batch(int64_t first, int64_t count) const;

 private:
  struct Pick {
    int64_t index;
    int64_t down = 0;
    int64_t right = 0;
    bool mirrored = false;
  };

  Batch assemble(const std::vector<Pick>& picks) const;

  int64_t height_;
  int64_t width_;
  std::vector<uint8_t> pixels_;
  std::vector<int64_t> labels_;
  std::vector<int64_t> order_;
  int64_t ordered_epoch_ = -1;
};

}  // namespace examples
