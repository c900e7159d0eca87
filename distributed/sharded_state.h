#pragma once

#include <remat/nn/optim/optimizer.h>

namespace remat::distributed {

// Divides the optimizer's parameters among the ranks. Each keeps the state of its own alone, updates those in step(),
// and sends them to the others. The bits are the same as without this.
//
// From then on, all ranks must call step() together, with the same gradients. state_dict() gives this rank's part.
void shard_state(optim::Optimizer& optimizer);

}  // namespace remat::distributed
