// One table of op cases drives every check of the ops: CPU against CUDA, finite differences, recomputation, PyTorch.
#pragma once

#include "support/testing.h"

namespace remat::testing {

struct OpInput {
  enum class Kind {
    kSigned,  // distinct, and clear of zero, so that finite differences cross no kink
    kPositive,
    kConstant,  // positive, with no gradient and always float32
    kIndices,   // int64, from 0 to 4
  };
  Dims sizes;
  Kind kind = Kind::kSigned;
};

struct OpCase {
  const char* name;
  const char* pytorch;  // the same function as a Python expression of the list x; null if PyTorch cannot match it
  std::vector<OpInput> inputs;
  Tensor (*apply)(const Tensors& x);
  bool smooth = true;  // false where finite differences say nothing
};

std::vector<OpCase> elementwise_cases();
std::vector<OpCase> layout_cases();
std::vector<OpCase> layer_cases();
std::vector<OpCase> transformer_cases();
std::vector<OpCase> language_cases();
std::vector<OpCase> volume_cases();
const std::vector<OpCase>& op_cases();

struct OpRun {
  Tensors inputs;
  Tensor output;
  Tensor output_grad;   // undefined if nothing is differentiable
  Tensors input_grads;  // undefined where there is none
};

// On the CPU, and the same at every call. bfloat16 can hold those of small tensors distinct.
Tensors make_inputs(const OpCase& op_case, DType dtype);
// Forward, `between`, then backward from a random gradient.
OpRun run_case(const OpCase& op_case, const Tensors& inputs, Device device, const std::function<void()>& between = {});

}  // namespace remat::testing
