#pragma once

#include <remat/loaders/image.h>
#include <remat/loaders/image_depth.h>
#include <remat/loaders/sample_warnings.h>

namespace remat::data {

// Reads the images of one split on a common scale. Threads may read at once.
class ColourReader {
 public:
  // Settles an open depth by up to 32 of the files, evenly spread. If none has 16 bits, it is 16.
  ColourReader(const std::vector<std::string>& files, ImageDepth& depth);

  ImagePart read(const std::string& path, const ChooseCrop& choose, int64_t side);
  // For the data's digest, since the same files give other values at another depth.
  std::string scale() const { return std::to_string(bits_) + " bits "; }

 private:
  int bits_;
  const char* bits_name_;
  SampleWarnings too_bright_;
};

}  // namespace remat::data
