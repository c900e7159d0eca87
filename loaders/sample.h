#pragma once

#include <remat/loaders/image.h>

namespace remat::data {

// A square RGB image with one label, or with one for each pixel.
struct Sample {
  Image image;
  std::vector<int64_t> labels;
};

}  // namespace remat::data
