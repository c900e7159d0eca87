// Fused optimizer updates. One call changes all its tensors or, if memory runs out, none. It is one op, unless tensors
// wait on the host.
#pragma once

#include <remat/runtime/tensor/tensor.h>

#include <span>

namespace remat::internal {

// Dense tensors on one device, each with its parameter's layout. They are float32; for Adam, the parameter with its
// gradient may be bfloat16, and so may the two moments.
struct UpdateItem {
  Tensor parameter;
  Tensor grad;
  Tensor first_moment;   // SGD's momentum; undefined without one
  Tensor second_moment;  // Adam's alone
  int64_t step;          // counts from 1
  size_t rule;           // which of the call's rules
  size_t number;         // of the parameter. With the step, it decides how bfloat16 is rounded
};

struct SgdRule {
  float lr, momentum, dampening, weight_decay;
  bool nesterov;
};

struct AdamRule {
  double lr, beta1, beta2, eps, weight_decay;
  bool decoupled;  // AdamW
};

void sgd_update(std::span<const UpdateItem> items, std::span<const SgdRule> rules);
void adam_update(std::span<const UpdateItem> items, std::span<const AdamRule> rules);

}  // namespace remat::internal
