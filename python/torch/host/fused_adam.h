// Lets the host's processor take parts of aten::_fused_adam_ and aten::_fused_adamw_.
#pragma once

#include <remat/python/torch/host/adam_formula.h>
#include <remat/python/torch/ops/kernel.h>

#include <ATen/core/function_schema.h>
#include <absl/functional/function_ref.h>

#include <optional>

namespace remat::internal {

// For one call of the op. Making it runs a few small ops, so the thread must not hold the op lock.
class FusedAdamOnHost {
 public:
  // Runs the op on other arguments, at once.
  using Run = absl::FunctionRef<void(std::span<const c10::IValue>)>;

  // Nothing for another op, or if the host would not give the device's bits. The first call of each kind tries that
  // out.
  static std::optional<FusedAdamOnHost> of(const c10::FunctionSchema& schema, std::span<const c10::IValue> arguments,
                                           Run run);
  // For the positions [first, end) of the op's lists.
  std::unique_ptr<HostKernel> part(size_t first, size_t end) const;

 private:
  FusedAdamOnHost(const AdamSettings& settings, at::Tensor powers) : settings_(settings), powers_(std::move(powers)) {}

  AdamSettings settings_;
  at::Tensor powers_;
};

}  // namespace remat::internal
