#include <remat/runtime/fusion/fused_part.h>

#include <remat/base/hash.h>
#include <remat/runtime/fusion/chain_builder.h>

#include <algorithm>

namespace remat::internal {
namespace {

// A Chain takes 22 KB, and a program may have thousands.
struct ChainOfPart final : FusedPart {
  explicit ChainOfPart(const ChainBuilder& builder) {
    const Chain::Pass& pass = builder.chain().passes[0];
    steps.assign(pass.steps.begin(), pass.steps.end());
    for (const Term::Operand& load : builder.loads())
      loads.push_back({load.value, view_of(load.spec), element_size(load.spec.dtype)});
    signature = mix(hash_text(builder.chain().name()), steps.size());
  }

  std::vector<Chain::Step> steps;  // the last is stored
};

}  // namespace

View view_of(const Spec& spec) {
  return {{spec.sizes.begin(), spec.sizes.end()}, {spec.strides.begin(), spec.strides.end()}, spec.offset};
}

Spec spec_of(const View& view, DType dtype) {
  Spec spec{dtype, {}, {}, view.offset};
  for (size_t dim = 0; dim < view.sizes.size(); ++dim) {
    spec.sizes.push_back(view.sizes[dim]);
    spec.strides.push_back(view.strides[dim]);
  }
  return spec;
}

// Where the Fuser would write a term to cut the chain, this one loads it, and the program computes it first.
std::unique_ptr<FusedPart> FusibleSplitOp::fuse(Value& result, const View& view, MayLoad may_load) const {
  if (view.sizes.size() > Dims::kCapacity) return nullptr;
  std::vector<const Value*> cuts;
  const auto term_of = [&](Value& value) -> Term* {
    Term* own = static_cast<const FusibleSplitOp&>(*DeferredTask::op_of(value)).term.get();
    if (own == nullptr || std::ranges::count(cuts, &value) > 0) return nullptr;
    own->value = &value;
    return own;
  };
  term->value = &result;
  for (const auto builder = std::make_unique<ChainBuilder>();; builder->clear()) {
    if (builder->add_view(*term, spec_of(view, term->spec.dtype), term_of)) {
      auto fused = std::make_unique<ChainOfPart>(*builder);
      if (may_load(fused->loads)) return fused;
    }
    const Term* cut = builder->place_to_cut();
    if (cut == nullptr || cut == term.get()) return nullptr;
    cuts.push_back(cut->value);
  }
}

Chain chain_of(const Program::Instruction& instruction) {
  const std::vector<Chain::Step>& steps = static_cast<const ChainOfPart&>(*instruction.fused).steps;
  Chain chain;
  Chain::Pass& pass = chain.passes.emplace_back();
  pass.steps.assign(steps.begin(), steps.end());
  for (Chain::Step& step : pass.steps) {
    if (step.op == nullptr)
      step.spec = spec_of(instruction.from[static_cast<size_t>(step.operands[0])].view, step.spec.dtype);
  }
  const Spec& place = chain.outputs.emplace_back(spec_of(instruction.to[0].view, steps.back().spec.dtype));
  pass.stores.push_back({static_cast<int>(steps.size()) - 1, 0, place});
  return chain;
}

}  // namespace remat::internal
