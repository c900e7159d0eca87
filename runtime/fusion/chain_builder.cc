#include <remat/runtime/fusion/chain_builder.h>

#include <remat/runtime/fusion/projection.h>

#include <algorithm>

namespace remat::internal {
namespace {

bool can_inline(const Term& term, const Spec& view) {
  if (view.dtype != term.spec.dtype) return false;
  if (term.is_constant()) return true;
  // Each repeat of a broadcast element would be computed again.
  if (term.is_patchwork() || view.is_broadcast()) return false;
  return !term.op->depends_on_place() || view.numel() == term.spec.numel();
}

}  // namespace

void ChainBuilder::begin_output(Term& term) {
  for (PassFacts& facts : facts_) facts.kept_steps = facts.values.size();
  kept_loads_ = loads_.size();
  inlined_before_ = inlines_;
  shares_work_ = outputs_.empty();
  place_to_cut_ = nullptr;
  outputs_.push_back(&term);
  chain_.outputs.push_back(term.spec);
}

bool ChainBuilder::add(Term& term) {
  begin_output(term);
  const auto term_of = [](Value& value) { return Term::of(value); };
  if (!term.is_patchwork()) return store(term, term.spec, term.spec, term_of) && shares_work_;
  // The ground's pass must come before those of the patches.
  if (term.has_ground() && outputs_.size() > 1) return false;
  for (size_t patch = 0; patch < term.operand_count(); ++patch) {
    Term& source = *Term::of(*term.source(patch));
    if (!store(source, source.spec, term.view(patch), term_of)) return false;
  }
  return shares_work_;
}

bool ChainBuilder::add_view(Term& term, const Spec& view, TermOf term_of) {
  begin_output(term);
  return store(term, view, view, term_of);
}

void ChainBuilder::take_back() {
  outputs_.pop_back();
  chain_.outputs.pop_back();
  loads_.resize(kept_loads_);
  inlines_ = inlined_before_;
  for (size_t pass = 0; pass < facts_.size(); ++pass) {
    facts_[pass].values.resize(facts_[pass].kept_steps);
    chain_.passes[pass].steps.resize(facts_[pass].kept_steps);
    auto& stores = chain_.passes[pass].stores;
    while (!stores.empty() && stores.back().output == outputs_.size()) stores.pop_back();
  }
  for (; !facts_.empty() && facts_.back().values.empty(); facts_.pop_back()) chain_.passes.pop_back();
}

void ChainBuilder::clear() {
  chain_.passes.clear();
  chain_.outputs.clear();
  facts_.clear();
  outputs_.clear();
  loads_.clear();
  inlines_ = false;
}

size_t ChainBuilder::evictable_bytes() const {
  size_t bytes = 0;
  for (const Spec& output : chain_.outputs) bytes += output.bytes();
  for (auto load = loads_.begin(); load != loads_.end(); ++load) {
    const bool is_first = std::ranges::find(loads_.begin(), load, load->value, &Term::Operand::value) == load;
    if (is_first && load->value->is_evictable()) bytes += load->value->bytes;
  }
  return bytes;
}

bool ChainBuilder::store(Term& term, const Spec& view, const Spec& place, TermOf term_of) {
  const auto runs_alike = [&](const Chain::Pass& pass) {
    const Spec& other = pass.stores[0].spec;
    return other.sizes == place.sizes && memory_order(other) == memory_order(place);
  };
  pass_ = static_cast<size_t>(std::ranges::find_if(chain_.passes, runs_alike) - chain_.passes.begin());
  if (pass_ == chain_.passes.size()) {
    chain_.passes.emplace_back();
    facts_.emplace_back();
  }
  const std::optional<int> step = emit(*term.value, view, true, term_of);
  if (!step) return false;
  Chain::Pass& pass = chain_.passes[pass_];
  pass.stores.push_back({*step, outputs_.size() - 1, place});
  return loads_.size() + pass.stores.size() <= kMostAccesses;
}

// Returns the step that gives the value's elements at `view`. The view is passed down to the loads, so that a slice or
// a transpose of a term costs nothing.
std::optional<int> ChainBuilder::emit(Value& value, const Spec& view, bool is_stored, TermOf term_of) {
  const PassFacts& facts = facts_[pass_];
  for (size_t step = 0; step < facts.values.size(); ++step) {
    if (facts.values[step] != &value || chain_.passes[pass_].steps[step].spec != view) continue;
    shares_work_ = shares_work_ || step < facts.kept_steps;
    return static_cast<int>(step);
  }
  Term* const found = value.is_deferred ? term_of(value) : nullptr;
  if (found == nullptr) {
    loads_.push_back({&value, view});
    return append(value, {nullptr, view, {static_cast<int>(loads_.size()) - 1}});
  }
  Term& term = *found;
  const auto refuse = [&] {
    place_to_cut_ = &term;
    return std::nullopt;
  };
  if (!is_stored && !can_inline(term, view)) return refuse();
  Chain::Step step{term.op, view, decltype(step.operands)(term.operand_count(), Chain::kLeftOut)};
  // Loads come last, so that a chain that grows too long has a finished term to be cut at.
  for (const bool deferred : {true, false}) {
    for (size_t i = 0; i < term.operand_count(); ++i) {
      Value* operand = term.source(i);
      if (operand == nullptr || operand->is_deferred != deferred) continue;
      const std::optional<Spec> seen = project(view, term.spec, term.view(i));
      if (!seen) return refuse();
      const std::optional<int> source = emit(*operand, *seen, false, term_of);
      if (!source) return std::nullopt;
      step.operands[i] = *source;
    }
  }
  inlines_ = inlines_ || !is_stored;
  if (!is_stored && !term.is_constant()) place_to_cut_ = &term;
  return append(value, std::move(step));
}

std::optional<int> ChainBuilder::append(const Value& value, Chain::Step step) {
  auto& steps = chain_.passes[pass_].steps;
  steps.push_back(std::move(step));
  facts_[pass_].values.push_back(&value);
  if (steps.size() > kMostSteps || loads_.size() > kMostAccesses) return std::nullopt;
  return static_cast<int>(steps.size()) - 1;
}

}  // namespace remat::internal
