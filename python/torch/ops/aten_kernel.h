// One call of an op, as PyTorch's dispatcher hands it over: a stack of arguments.
#pragma once

#include <remat/python/torch/ops/op_traits.h>

#include <ATen/core/Generator.h>

namespace remat::internal {

// Lists may nest.
template <class Visit>
void visit_tensors_in(const c10::IValue& value, const Visit& visit) {  // NOLINT(misc-no-recursion)
  if (value.isTensor()) return visit(value.toTensor());
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) visit_tensors_in(item, visit);
  } else if (value.isTuple()) {
    for (const c10::IValue& item : value.toTupleRef().elements()) visit_tensors_in(item, visit);
  } else if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) visit_tensors_in(entry.value(), visit);
  }
}

// The rest of an op's way through the dispatcher.
struct Onward {
  void call(torch::jit::Stack& stack) const;

  c10::OperatorHandle op;
  c10::DispatchKeySet keys;
  const c10::SafeKernelFunction* backend_selector;  // the kernel that remat's took the place of, or null
};

// An op's arguments without their tensors, which can so be kept.
class BareArguments {
 public:
  explicit BareArguments(std::span<const c10::IValue> arguments);
  // The operands are in a Kernel's order.
  torch::jit::Stack with(std::span<const at::Tensor> operands) const;

 private:
  static constexpr uint32_t kNotInList = UINT32_MAX;
  struct Place {
    uint32_t slot;
    uint32_t item;
  };

  torch::jit::Stack arguments_;
  absl::InlinedVector<Place, 4> places_;
};

class FusionRule;

class AtenKernel final : public Kernel {
 public:
  AtenKernel(const Onward& onward, const OpTraits& traits, std::span<const c10::IValue> arguments);

  Tensors run() override;
  // For a composite op, with no lock held. Each op that it calls comes to remat by itself.
  void run_as_its_ops();
  void forget_results() override { returned.clear(); }
  std::unique_ptr<Replay> record() override;
  at::Tensor result_without_bytes() override;
  void wait_for_work() override;
  bool try_to_defer(DeviceArena& arena) override;
  bool is_elementwise() const override;

  const Onward& onward() const { return onward_; }
  const c10::FunctionSchema& schema() const { return onward_.op.schema(); }
  std::span<const c10::IValue> arguments() const { return arguments_; }
  const c10::IValue& argument(std::string_view argument_name) const;

  const FusionRule* fusion_rule = nullptr;
  // What the op returned.
  torch::jit::Stack returned;

 private:
  void add_operand(const at::Tensor& tensor, Access access, size_t slot);
  bool fills_its_out() const;
  void choose_device();
  bool repeats() const;
  bool has_float_dtype() const;
  bool cannot_race() const;
  void save_generator();

  Onward onward_;
  const OpTraits& traits_;
  std::span<const c10::IValue> arguments_;
  at::Generator generator_;
  at::Generator generator_before_;
  bool has_run_ = false;
};

}  // namespace remat::internal
