#include "support/op_cases.h"

#include <algorithm>
#include <random>

namespace remat::testing {

const std::vector<OpCase>& op_cases() {
  static const std::vector<OpCase> all = [] {
    std::vector<OpCase> cases;
    for (const auto& family :
         {elementwise_cases(), layout_cases(), layer_cases(), transformer_cases(), language_cases(), volume_cases()}) {
      cases.insert(cases.end(), family.begin(), family.end());
    }
    return cases;
  }();
  return all;
}

Tensors make_inputs(const OpCase& op_case, DType dtype) {
  std::mt19937 random(7);
  Tensors inputs;
  for (const OpInput& input : op_case.inputs) {
    Floats values(static_cast<size_t>(zeros(input.sizes).numel()));
    for (size_t i = 0; i < values.size(); ++i) {
      const float spread = (static_cast<float>(i) + 0.3F * static_cast<float>(inputs.size() + 1)) /
                           static_cast<float>(values.size() + 1);
      const float sign = input.kind == OpInput::Kind::kSigned && i % 2 == 0 ? -1 : 1;
      values[i] = input.kind == OpInput::Kind::kIndices ? static_cast<float>(i % 5) : sign * (0.25F + 1.5F * spread);
    }
    std::shuffle(values.begin(), values.end(), random);
    inputs.push_back(tensor(values)
                         .view(input.sizes)
                         .to(input.kind == OpInput::Kind::kIndices    ? kInt64
                             : input.kind == OpInput::Kind::kConstant ? kFloat32
                                                                      : dtype));
  }
  return inputs;
}

OpRun run_case(const OpCase& op_case, const Tensors& inputs, Device device, const std::function<void()>& between) {
  OpRun run;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const bool differentiable = op_case.inputs[i].kind <= OpInput::Kind::kPositive;
    run.inputs.push_back(inputs[i].detach().clone().to(device).requires_grad_(differentiable));
  }
  manual_seed(3);
  run.output = op_case.apply(run.inputs);
  if (between) between();
  if (run.output.requires_grad()) {
    run.output_grad = randn(run.output.sizes()).to(kBFloat16).to(device, run.output.dtype());
    run.output.backward(run.output_grad);
  }
  for (const Tensor& input : run.inputs) run.input_grads.push_back(input.grad());
  return run;
}

}  // namespace remat::testing
