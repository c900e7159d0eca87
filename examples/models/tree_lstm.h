// A binary TreeLSTM (Tai et al., 2015) with one set of weights for each operator.
#pragma once

#include <remat/remat.h>

namespace examples {

// In postfix order: a leaf, or the operator that joins the last two subtrees.
using Tree = std::vector<int>;
inline constexpr int kLeaf = -1;

class TreeLstm : public remat::nn::Module {
 public:
  TreeLstm(int64_t symbols, int operators, int64_t width);
  // `leaves` is [leaves, batch]. The result scores each symbol.
  remat::Tensor evaluate(const Tree& tree, const remat::Tensor& leaves);

 private:
  struct State {
    remat::Tensor hidden;
    remat::Tensor cell;
  };

  State join(int which, const State& left, const State& right) const;

  remat::nn::Embedding embedding_;
  std::vector<remat::nn::Linear> gates_;
  remat::nn::Linear head_;
};

}  // namespace examples
