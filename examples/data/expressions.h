#pragma once

#include "common.h"
#include "models/tree_lstm.h"

namespace examples {

// A batch of expressions over the digits: max, min and the sum modulo 10. They share one random tree and its operators.
struct Expressions {
  static constexpr int64_t kDigits = 10;
  static constexpr int kOperators = 3;

  Tree tree;
  remat::Tensor digits;  // [leaves, batch], on the CPU
  remat::Tensor values;  // [batch]
};

Expressions random_expressions(int64_t leaves, int64_t batch_size, StepRandom random);

}  // namespace examples
