#pragma once

#include <remat/loaders/argument_names.h>

#include <cstdint>

namespace remat::data {

// How many bits of a 16-bit PNG are in use: a scanner's 12 bits are often stored as they are. All splits of a data set
// share one depth, so that a dark image stays darker than a bright one.
struct ImageDepth {
  // From 8 to 16. With 0, the first split that is opened settles it from a sample of its images.
  explicit ImageDepth(int64_t given_bits = 0, const ArgumentNames& names = {});

  int bits;
  bool was_measured = false;  // that sample had images of 16 bits
  const char* argument_name;
};

}  // namespace remat::data
