#pragma once

#include <remat/runtime/autograd/node.h>

namespace remat::internal {

// The nodes that the roots reach, each before those that it sends to. The order follows from the graph alone.
std::vector<Node*> nodes_below(std::span<const Edge> roots);

}  // namespace remat::internal
