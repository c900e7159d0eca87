#include "data/expressions.h"

#include <algorithm>

namespace examples {

Expressions random_expressions(int64_t leaves, int64_t batch_size, StepRandom random) {
  Tree tree;
  std::vector<int64_t> digits;
  std::vector<std::vector<int64_t>> values;  // as the model's stack of subtrees
  for (int64_t left = leaves; left > 0 || values.size() > 1;) {
    if (values.size() < 2 || (left > 0 && random.below(2) == 0)) {
      tree.push_back(kLeaf);
      for (int64_t& digit : values.emplace_back(batch_size))
        digits.push_back(digit = random.below(Expressions::kDigits));
      --left;
      continue;
    }
    const int which = tree.emplace_back(random.below(Expressions::kOperators));
    std::vector<int64_t>& first = values[values.size() - 2];
    std::transform(first.begin(), first.end(), values.back().begin(), first.begin(), [&](int64_t a, int64_t b) {
      return which == 0 ? std::max(a, b) : which == 1 ? std::min(a, b) : (a + b) % Expressions::kDigits;
    });
    values.pop_back();
  }
  return {tree, remat::from_data(digits.data(), {leaves, batch_size}, {.dtype = remat::kInt64}),
          remat::tensor(values[0])};
}

}  // namespace examples
