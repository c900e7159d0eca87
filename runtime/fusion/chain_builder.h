#pragma once

#include <remat/runtime/fusion/chain.h>
#include <remat/runtime/fusion/term.h>

#include <absl/functional/function_ref.h>

namespace remat::internal {

// Gathers terms, with the terms behind them, into one chain.
class ChainBuilder {
 public:
  // Null for a deferred value that the chain should load.
  using TermOf = absl::FunctionRef<Term*(Value&)>;

  // False if the term shares no work with those already here, or cannot be made by this chain. The builder must then be
  // given take_back() before anything else.
  bool add(Term& term);
  // For an empty builder. The chain stores only that view of the term.
  bool add_view(Term& term, const Spec& view, TermOf term_of);
  // Undoes the last add().
  void take_back();
  // A term that the last add() put inside the chain, or failed to. With that one written first, the chain is shorter.
  Term* place_to_cut() const { return place_to_cut_; }

  const std::vector<Term*>& outputs() const { return outputs_; }
  const std::vector<Term::Operand>& loads() const { return loads_; }
  // Whether the chain is that term and no more, so that it could not be cut.
  bool is_only(const Term& term) const { return outputs_.size() == 1 && outputs_[0] == &term && !inlines_; }
  // One step alone, which its own op can run.
  bool is_trivial() const { return is_only(*outputs_[0]) && !outputs_[0]->is_patchwork(); }
  // The arena that it needs beside the values without lineage.
  size_t evictable_bytes() const;
  const Chain& chain() const { return chain_; }
  void clear();

 private:
  // Beyond these, a kernel runs out of registers, and takes long to compile.
  static constexpr size_t kMostSteps = 128;
  static constexpr size_t kMostAccesses = 32;

  struct PassFacts {
    absl::InlinedVector<const Value*, 48> values;  // by step
    size_t kept_steps = 0;                         // by take_back()
  };

  void begin_output(Term& term);
  bool store(Term& term, const Spec& view, const Spec& place, TermOf term_of);
  std::optional<int> emit(Value& value, const Spec& view, bool is_stored, TermOf term_of);
  std::optional<int> append(const Value& value, Chain::Step step);

  Chain chain_;
  absl::InlinedVector<PassFacts, 2> facts_;
  std::vector<Term*> outputs_;
  std::vector<Term::Operand> loads_;
  bool inlines_ = false;

  // Of the last add().
  size_t pass_ = 0;
  size_t kept_loads_ = 0;
  bool inlined_before_ = false;
  bool shares_work_ = false;
  Term* place_to_cut_ = nullptr;
};

}  // namespace remat::internal
