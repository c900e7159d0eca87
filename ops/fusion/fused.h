#pragma once

#include <remat/runtime/tensor/fusion/chain.h>

namespace remat::internal {

// The op that a chain becomes.
class Fused final : public Op {
 public:
  explicit Fused(Chain chain);
  const Chain& chain() const { return chain_; }

  const char* name() const override { return name_; }
  Specs outputs(std::span<const Spec> /*inputs*/) const override { return chain_.outputs; }
  uint64_t variant() const override;
  Preparation prepare(const Problem& problem) const override;
  void run(const Launch& launch) const override;

 private:
  Chain chain_;
  const char* name_;
};

// Compiles what has not been compiled yet.
Preparation prepare_cuda_chain(const Problem& problem, const Chain& chain);
void run_cuda_chain(const Launch& launch);

}  // namespace remat::internal
