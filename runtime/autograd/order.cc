#include <remat/runtime/autograd/order.h>

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <queue>

namespace remat::internal {

// The latest node goes first, as in PyTorch. But the elementwise nodes that one of their kind makes ready in its module
// follow it at once, so that they fuse. In silu(gate(x)) * up(x), the product of `up` would otherwise come between.
std::vector<Node*> nodes_below(std::span<const Edge> roots) {
  absl::flat_hash_map<const Node*, size_t> senders;
  std::vector<Node*> nodes;
  const auto reach = [&](std::span<const Edge> edges) {
    for (const Edge& edge : edges) {
      if (edge.node && senders[edge.node.get()]++ == 0) nodes.push_back(edge.node.get());
    }
  };
  reach(roots);
  for (size_t next = 0; next < nodes.size(); ++next) reach(nodes[next]->edges);  // nodes grows

  struct Ready {
    bool continues_chain;
    Node* node;
    bool operator<(const Ready& other) const {
      return std::pair(continues_chain, node->sequence) < std::pair(other.continues_chain, other.node->sequence);
    }
  };
  std::priority_queue<Ready> ready;
  const auto send = [&](const Node* from, std::span<const Edge> edges) {
    for (const Edge& edge : edges) {
      Node* const to = edge.node.get();
      if (to == nullptr || --senders[to] > 0) continue;
      ready.push({from != nullptr && from->is_elementwise && to->is_elementwise && from->module == to->module, to});
    }
  };
  send(nullptr, roots);
  for (Node*& node : nodes) {
    node = ready.top().node;
    ready.pop();
    send(node, node->edges);
  }
  return nodes;
}

}  // namespace remat::internal
