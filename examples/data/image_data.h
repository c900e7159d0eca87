#pragma once

#include <remat/remat.h>

#include <string>
#include <vector>

#include "common.h"

namespace examples {

inline constexpr const char* kImageBitsHelp =
    "the bits in use in 16-bit PNG images, from 8 to 16; 0 takes the fewest that hold a sample of the images";
// Says what was found, if the flag left it open.
void announce(const ImageDepth& depth);

// Random images and labels from the library's generator, on the CPU and channels-last.
Batch synthetic_batch(const remat::Dims& sizes, int64_t classes);

// One split of a folder in MNIST's layout.
class GreyImages {
 public:
  GreyImages(const std::string& folder, remat::data::Split split);

  int64_t size() const { return static_cast<int64_t>(labels_.size()); }
  int64_t classes() const;
  // Tells one data set from another by the sum of its pixels.
  std::string fingerprint() const;
  DataDigest digest() const;

  // Each image is shifted and perhaps mirrored.
  Batch shifted_batch(const std::vector<int64_t>& indices, StepRandom random) const;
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
};

}  // namespace examples
