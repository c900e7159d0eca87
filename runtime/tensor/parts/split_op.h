// One of the runtime's own ops, with all that it takes to run any part of it at any later time.
#pragma once

#include <remat/runtime/fusion/fused_part.h>
#include <remat/runtime/tensor/op.h>

namespace remat::internal {

struct NativeSplitOp final : FusibleSplitOp {
  // A view, and the address that it counts from.
  struct Bound {
    std::byte* base;
    View view;
  };

  // `specs` are of all the op's inputs, then of its outputs. Without axes, it has one part.
  NativeSplitOp(Context& context, OpPtr op, std::span<const Spec> specs, std::vector<bool> is_left_out,
                bool is_in_place, bool may_fuse);

  std::shared_ptr<const SplitOp> with_split(const Split& other) const override;

  // Each takes what the op is given: the inputs that are not left out, then the outputs.
  Preparation prepare(std::span<const View> views, const Preparation* of_whole) const;
  void launch(std::span<const Bound> tensors, const Preparation& preparation, std::byte* workspace) const;

  Context& context;
  OpPtr op;
  std::vector<bool> is_left_out;    // by input
  std::vector<DType> dtypes;        // by tensor of the split
  std::vector<bool> takes_strides;  // likewise
  std::optional<OpAxes> axes;
  Specs outputs;
  std::optional<Preparation> whole;  // for an op whose parts should take the same algorithm
};

// With no source, it writes zeros.
void copy_bits(Context& context, const NativeSplitOp::Bound* from, const NativeSplitOp::Bound& to, size_t item_bytes);

// False too if that cannot be found out in the room that there is.
bool parts_give_the_same_bits(const NativeSplitOp& op, const Split& split);

}  // namespace remat::internal
