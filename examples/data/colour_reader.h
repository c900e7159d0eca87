#pragma once

#include "data/image.h"
#include "data/sample_warnings.h"

namespace examples {

// How many bits of a 16-bit PNG are in use: a scanner's 12 bits are often stored as they are. All splits of a data set
// share one depth, so that a dark image stays darker than a bright one.
struct ImageDepth {
  // 0 leaves it to the first reader. It throws unless `given_bits` is that, or from 8 to 16.
  explicit ImageDepth(int64_t given_bits);

  int bits;
};

inline constexpr const char* kImageBitsHelp =
    "the bits in use in 16-bit PNG images, from 8 to 16; 0 takes the fewest that hold a sample of the images";

// Reads the images of one split on a common scale. Threads may read at once.
class ColourReader {
 public:
  // Settles an open depth by up to 32 of the files, evenly spread. If none has 16 bits, it is 16.
  ColourReader(const std::vector<std::string>& files, ImageDepth& depth);

  Image read(const std::string& path, int64_t least_side);
  // For the data's digest, since the same files give other values at another depth.
  std::string scale() const { return std::to_string(bits_) + " bits "; }

 private:
  int bits_;
  SampleWarnings too_bright_;
};

}  // namespace examples
