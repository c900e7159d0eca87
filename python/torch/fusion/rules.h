// Which of ATen's ops are fused, and what each computes, in which dtype and with which strides.
//
// A rule describes only a call that is sure to succeed. Any other is left to ATen, which then raises its own error.
#pragma once

#include <remat/python/torch/fusion/aten_step.h>

#include <ATen/core/function_schema.h>

#include <span>

namespace remat::internal {

class ArgumentReader;

struct ElementwiseCall {
  std::shared_ptr<AtenStep> step;
  absl::InlinedVector<const at::Tensor*, 3> operands;  // the formula's, among the arguments; null for a number
  Spec result;                                         // for an op in place, its first argument
  uint32_t number_slots = 0;  // a bit for each argument that could be another number, with the same function
};

// A new tensor that is zeros, but for the places that other tensors are copied to.
struct PatchworkCall {
  struct Patch {
    const at::Tensor* source;
    Spec view;  // of the source, with the sizes of the place
    Spec place;
  };

  Spec result;
  absl::InlinedVector<Patch, 2> patches;
};

class FusionRule {
 public:
  using Arguments = std::span<const c10::IValue>;

  explicit FusionRule(const c10::FunctionSchema& schema);

  bool is_elementwise() const { return read_elementwise_ != nullptr; }
  bool is_patchwork() const { return read_patchwork_ != nullptr; }
  // ATen makes it of ops that are fused.
  bool is_composite() const { return is_composite_; }
  bool is_in_place() const { return is_in_place_; }
  // Each is for its own kind of op.
  std::optional<ElementwiseCall> elementwise(Arguments arguments) const;
  std::optional<PatchworkCall> patchwork(Arguments arguments) const { return read_patchwork_(arguments); }

 private:
  void (*read_elementwise_)(ArgumentReader&) = nullptr;
  std::optional<PatchworkCall> (*read_patchwork_)(Arguments) = nullptr;
  bool is_composite_ = false;
  bool is_in_place_ = false;
};

// patchworks.cc
std::optional<PatchworkCall> read_cat(FusionRule::Arguments arguments);
std::optional<PatchworkCall> read_slice_backward(FusionRule::Arguments arguments);
std::optional<PatchworkCall> read_select_backward(FusionRule::Arguments arguments);

}  // namespace remat::internal
