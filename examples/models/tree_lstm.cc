#include "models/tree_lstm.h"

namespace examples {

using remat::Tensor;

TreeLstm::TreeLstm(int64_t symbols, int operators, int64_t width)
    : embedding_(register_module("embedding", remat::nn::Embedding(symbols, width))),
      head_(register_module("head", remat::nn::Linear(width, symbols))) {
  for (int which = 0; which < operators; ++which) {
    gates_.emplace_back(register_module("gates" + std::to_string(which), remat::nn::Linear(2 * width, 5 * width)));
  }
}

TreeLstm::State TreeLstm::join(int which, const State& left, const State& right) const {
  const int64_t width = left.hidden.size(1);
  const std::vector<Tensor> parts =
      gates_[static_cast<size_t>(which)](remat::cat({left.hidden, right.hidden}, 1)).split(4 * width, 1);
  const std::vector<Tensor> gate = parts[0].sigmoid().chunk(4, 1);
  Tensor cell = gate[0] * parts[1].tanh();
  cell = cell + gate[1] * left.cell;
  cell = cell + gate[2] * right.cell;
  return {gate[3] * cell.tanh(), cell};
}

Tensor TreeLstm::evaluate(const Tree& tree, const Tensor& leaves) {
  const Tensor embedded = embedding_(leaves);
  std::vector<State> subtrees;
  int64_t next_leaf = 0;
  for (const int node : tree) {
    if (node == kLeaf) {
      const Tensor cell = embedded[next_leaf++];
      subtrees.push_back({cell.tanh(), cell});
    } else {
      const State joined = join(node, subtrees[subtrees.size() - 2], subtrees.back());
      subtrees.pop_back();
      subtrees.back() = joined;
    }
  }
  return head_(subtrees.back().hidden);
}

}  // namespace examples
