#pragma once

#include "data/image_data.h"
#include "models/resnet.h"
#include "support/testing.h"

namespace remat::testing {

// A ResNet with its optimizer. No weight is zero, so every gradient counts from the first step.
class Training {
 public:
  Training(const examples::ResNetConfig& config, Device device) : model(config), device_(device) {
    for (const Tensor& parameter : model.parameters()) {
      const NoGradGuard no_grad;
      if (parameter.dim() == 1) parameter.uniform_(0.25, 0.75);
    }
    model.to(device);
  }

  // A new random batch each time.
  Tensor loss(int64_t batch_size, int64_t side) {
    const examples::Batch batch = examples::synthetic_batch({batch_size, 3, side, side}, 10).to(device_, kFloat32);
    return cross_entropy(model.forward(batch.images), batch.labels);
  }

  void step(int64_t batch_size, int64_t side) {
    loss(batch_size, side).backward();
    sgd.step();
    sgd.zero_grad();
  }

  Tensors state() const { return model.state_dict().values(); }

  examples::ResNet model;
  optim::SGD sgd{model.parameters(), {.lr = 0.02, .momentum = 0.9, .weight_decay = 1e-4}};

 private:
  Device device_;
};

inline examples::ResNetConfig tiny_resnet() { return {{2, 1}, 8, false, true, 3, 10}; }

}  // namespace remat::testing
