// One call of an op, as PyTorch's dispatcher hands it over: a stack of arguments.
#pragma once

#include <remat/python/torch/ops/op_traits.h>

#include <ATen/core/Generator.h>

namespace remat::internal {

// The rest of an op's way through the dispatcher.
struct Onward {
  void call(torch::jit::Stack& stack) const;

  c10::OperatorHandle op;
  c10::DispatchKeySet keys;
  const c10::SafeKernelFunction* backend_selector;  // PyTorch's own, or null
};

class AtenKernel final : public Kernel {
 public:
  AtenKernel(const Onward& onward, const OpTraits& traits, std::span<const c10::IValue> arguments);

  Tensors run() override;
  std::unique_ptr<Replay> record() override;

  // What the op returned.
  torch::jit::Stack returned;

 private:
  void add_operand(const at::Tensor& tensor, Access access);
  void choose_device();
  bool repeats() const;
  void save_generator();

  Onward onward_;
  const OpTraits& traits_;
  std::span<const c10::IValue> arguments_;
  at::Generator generator_;
  at::Generator generator_before_;
  bool has_run_ = false;
};

}  // namespace remat::internal
