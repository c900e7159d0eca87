// Randomness that depends on a step's number alone, so that the number is a position that a run can resume from.
#pragma once

#include <remat/base/error.h>
#include <remat/loaders/argument_names.h>

#include <cstdint>
#include <random>
#include <vector>

namespace remat::data {

// The standard fixes std::mt19937_64's output, but not that of its distributions or of std::shuffle.
class StepRandom {
 public:
  StepRandom(uint64_t seed, int64_t step, int64_t item = 0);

  int64_t below(int64_t bound) { return static_cast<int64_t>(generator_() % static_cast<uint64_t>(bound)); }
  double between(double low, double high) {
    return low + (high - low) * static_cast<double>(generator_() >> 11U) * 0x1p-53;
  }

 private:
  std::mt19937_64 generator_;
};

struct TooFewSamples : Error {
  using Error::Error;
};

// One of several processes that read a data set together. Each gets its own part of a batch that is `ranks` times as
// large, so together they see just what one process would with that batch.
struct Share {
  int64_t rank = 0;
  int64_t ranks = 1;
};

// Shuffles a data set anew each epoch. A short last batch is left out.
class ShuffledBatches {
 public:
  // Throws TooFewSamples, naming the `items`, if there are too few for one batch.
  ShuffledBatches(int64_t size, int64_t batch_size, uint64_t seed, const char* items = "samples",
                  const ArgumentNames& names = {}, Share share = {});

  int64_t steps_per_epoch() const { return static_cast<int64_t>(order_.size()) / batch_size_ / share_.ranks; }
  std::vector<int64_t> indices(int64_t step);

 private:
  int64_t batch_size_;
  uint64_t seed_;
  Share share_;
  std::vector<int64_t> order_;
  int64_t epoch_ = -1;
};

}  // namespace remat::data
