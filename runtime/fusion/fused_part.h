// Fusion within a program of parts (runtime/parts/program.h). A deferred op that is elementwise has a term too, so the
// ChainBuilder can compute any view of its result in one kernel, from values that are written or are no terms.
#pragma once

#include <remat/runtime/fusion/chain.h>
#include <remat/runtime/fusion/term.h>
#include <remat/runtime/parts/program.h>

namespace remat::internal {

View view_of(const Spec& spec);
Spec spec_of(const View& view, DType dtype);

// All the deferred ops of a front end that fuses are of this kind.
struct FusibleSplitOp : SplitOp {
  bool fuses() const final { return term != nullptr; }
  std::unique_ptr<FusedPart> fuse(Value& result, const View& view, MayLoad may_load) const final;

  // The Fuser knows nothing of it. Null unless the op is elementwise, and writes all of its result's storage.
  std::shared_ptr<Term> term;
};

// For an instruction of the kind kFused. Its inputs are the instruction's `from`, and its output is the `to`.
Chain chain_of(const Program::Instruction& instruction);

}  // namespace remat::internal
