#pragma once

#include <remat/runtime/tensor/tensor.h>

namespace remat::internal {

// Any tensor but the input may be undefined.
struct BatchNormCall {
  Tensor input{}, residual{}, weight{}, bias{}, running_mean{}, running_var{}, num_batches_tracked{};
  bool training = true;
  double momentum = 0.1;
  double eps = 1e-5;
  bool relu = false;  // a residual needs it
};

Tensor run_batch_norm(const BatchNormCall& call);
// As run_batch_norm(call) with run_batch_norm(shortcut) for its residual. If the two inputs have one dtype, that
// residual is never written.
Tensor run_batch_norms_and_relu(BatchNormCall call, const BatchNormCall& shortcut);

}  // namespace remat::internal
