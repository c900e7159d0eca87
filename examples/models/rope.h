#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace examples {

// How fast each pair of a head's features turns with the position.
struct Rope {
  std::string type = "default";  // or linear, dynamic, llama3 or yarn, which stretch a model to longer texts
  double theta = 10000;
  double factor = 1;
  double trained_length = 0;  // before the stretching
  // llama3 and yarn stretch the pairs that turn at most so often in that length, and leave those that turn at least so
  // often.
  double slow_turns = 1, fast_turns = 32;
  bool whole_pairs = true;  // yarn rounds those two to whole pairs
  double amplitude = 1;     // of the cosines and the sines

  // In radians a position, for a text of `length` tokens.
  std::vector<float> frequencies(int64_t head_width, int64_t length) const;
};

}  // namespace examples
