#include <remat/loaders/order.h>

#include <algorithm>
#include <numeric>

#include <remat/base/check.h>

namespace remat::data {

using internal::concat;
using internal::require;

StepRandom::StepRandom(uint64_t seed, int64_t step, int64_t item) {
  std::seed_seq sequence{seed, seed >> 32U, static_cast<uint64_t>(step), static_cast<uint64_t>(item)};
  generator_.seed(sequence);
}

ShuffledBatches::ShuffledBatches(int64_t size, int64_t batch_size, uint64_t seed, const char* items,
                                 const ArgumentNames& names, Share share)
    : batch_size_(batch_size), seed_(seed), share_(share), order_(static_cast<size_t>(std::max<int64_t>(size, 0))) {
  require(batch_size > 0, names.batch_size, " must be at least 1, got ", batch_size);
  require(share.rank >= 0 && share.rank < share.ranks, "there is no rank ", share.rank, " among ", share.ranks);
  if (batch_size <= size / share.ranks) return;
  const std::string on_each = share.ranks == 1 ? "" : concat(" on each of ", share.ranks, " ranks");
  throw TooFewSamples(concat(names.batch_size, " ", batch_size, on_each, " is more than the ", size, " ", items));
}

std::vector<int64_t> ShuffledBatches::indices(int64_t step) {
  require(step >= 0, "a step cannot be negative, got ", step);
  if (const int64_t epoch = step / steps_per_epoch(); epoch != epoch_) {
    StepRandom random(seed_, epoch, -1);
    std::iota(order_.begin(), order_.end(), 0);
    for (int64_t i = std::ssize(order_) - 1; i > 0; --i)
      std::iter_swap(order_.begin() + i, order_.begin() + random.below(i + 1));
    epoch_ = epoch;
  }
  const auto first = order_.begin() + (step % steps_per_epoch() * share_.ranks + share_.rank) * batch_size_;
  return {first, first + batch_size_};
}

}  // namespace remat::data
