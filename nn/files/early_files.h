// Migrations for the weights and checkpoints of release 0.1. Its modules did not notice an assignment such as
// `head->weight = embed->weight`: they went on listing the head's first weight, which nothing used, and saved that.
#pragma once

#include <remat/nn/modules/load_state.h>
#include <remat/nn/optim/optim.h>

namespace remat::internal {

// Leaves out what was saved for a member that has since been tied to another, or emptied.
WeightSources without_unused_weights(const WeightSources& weights, const nn::Module& model);

// An optimizer's state goes by the parameters' positions, which counted the unused ones.
NamedTensors with_present_positions(const NamedTensors& state, const nn::Module& model,
                                    const optim::Optimizer& optimizer);

}  // namespace remat::internal
