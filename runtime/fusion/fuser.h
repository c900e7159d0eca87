// Puts elementwise ops off, so that a chain of them reaches the engine as one op: one kernel, one recipe and one cost.
//
//     elementwise op --> a deferred value, or *term*            any other op, or a read --> a sweep
//
// A sweep writes the terms that the op needs. It also decides on each new term that the program holds, as autograd
// holds what it saves. One that is no dearer to compute than to read, such as sigmoid(x), stays deferred, and becomes a
// part of whichever chain uses it. The rest are written. A term that nobody holds is never written, unless a chain has
// to be cut there.
//
// The engine keeps what a term reads. The term is written before any of that changes.
#pragma once

#include <remat/runtime/account/labels.h>
#include <remat/runtime/fusion/chain_builder.h>
#include <remat/runtime/parts/splitter.h>

#include <absl/functional/function_ref.h>

namespace remat::internal {

// Both front ends use it. Each says only which of its ops are elementwise, and how to run a chain.
class Fuser final : private Observer {
 public:
  class Owner {
   public:
    virtual ~Owner() = default;
    // Passes the call to Engine::defer.
    virtual Values defer_term(Call call) = 0;
    // The call has only the sizes of its outputs. The current origin is the chain's.
    virtual Values execute_chain(const ChainBuilder& builder, Call call, Pass callers_pass) = 0;
    // They follow each block.
    virtual size_t guard_bytes() const { return 0; }
  };

  static constexpr int64_t kOff = INT64_MAX;
  static constexpr size_t kMostPatches = 8;

  // It is off at first.
  Fuser(Engine& engine, Labels& labels, Splitter& splitter, Owner& owner, bool has_lineage)
      : engine_(engine), labels_(labels), splitter_(splitter), owner_(owner), has_lineage_(has_lineage) {}
  void set_least_elements(int64_t count) { least_elements_ = count; }
  bool is_worth_deferring(int64_t elements) const { return elements >= least_elements_; }
  bool has_terms() const { return !terms_.empty(); }

  // These two return a term, which the caller owns, or null if the op must run now. No operand is in parts.
  // A sweep may come first and replace values, so this one may ask for the operands twice.
  Value* try_to_defer(ElementwisePtr op, const Spec& result, absl::FunctionRef<Term::Operands()> operands);
  // The target is a term, and the result is its next version.
  Value* try_to_defer_write(ElementwisePtr op, const Term::Operand& target, Term::Operands operands);
  // Whether a new tensor like this would be deferred, with room for two versions of it.
  bool would_defer(const Spec& result);

  // Call before any other op, which will make `new_bytes`. Those of these values that are terms are then replaced, and
  // no term reads the written ones. An elementwise op that needs none of that leaves the chains around it whole.
  void settle(std::span<Value* const> read, std::span<Value* const> written, size_t new_bytes = 0,
              bool is_elementwise = false);
  // The same for one value that the program reads or writes by itself.
  void settle_one(const Value& value, bool writes);
  // Call when an op turns out to need `bytes` in all, with its workspace.
  void make_way(size_t bytes);
  // Whether settle() would look at the terms again if it heard of these bytes.
  bool would_turn_tight(size_t new_bytes) { return has_terms() && !is_tight_ && is_tight_with(new_bytes); }
  // Call before the budget is set to this.
  void expect_budget(size_t bytes);
  // Starts all the work that the program has asked for, and has not used yet. What does not fit stays deferred.
  void finish();

  // For a value that the program held.
  void release(Value* value);
  // For execute_chain().
  CallParts parts_for_trace(const Chain& chain, size_t input_count) const;

 private:
  using Terms = std::vector<WeakValue>;

  // fuser.cc
  bool is_sweep_due(const Term::Operands& operands);
  bool claim_room(size_t new_bytes);
  bool is_evicting();
  bool has_room(size_t bytes);
  size_t room_for(size_t bytes);
  Value* make_term(const Spec& spec, const char* name, ElementwisePtr op, const Term::Operands& operands);
  void on_destroy(const Value& value) override;

  // sweep.cc
  class Thrift;
  bool is_a_burden(const Value& written);
  bool is_tight_with(size_t new_bytes);
  bool expect(size_t new_bytes);
  void choose_for(Terms& chosen, const Value& value, bool writes);
  void choose_held_readers(Terms& chosen, const Value& value);
  void sweep_all();
  void review_unheld();
  void sweep(const Terms& required, bool finishes = false);
  void write_all(const Terms& terms);
  void write_in_turn(const Terms& terms);
  void write_alone(WeakValue term, bool fuses);
  bool chain_is_affordable();
  void submit_chain();

  Engine& engine_;
  Labels& labels_;
  Splitter& splitter_;
  Owner& owner_;
  bool has_lineage_;
  int64_t least_elements_ = kOff;
  ChainBuilder builder_;    // kept for its buffers
  std::list<Term*> terms_;  // by serial
  // Those are written for their readers, whether or not the program holds them.
  size_t patchwork_bytes_ = 0;
  uint64_t next_serial_ = 0;
  uint64_t swept_at_ = 0;       // the next serial, at the last sweep
  uint64_t first_unswept_ = 0;  // lower than that if older terms need another look
  uint64_t sweep_ = 1;
  std::vector<WeakValue> unheld_;  // written values that only terms keep, and that have lost a reader or their holder
  bool is_tight_ = false;          // the terms that the program holds may not all fit
  Subscription subscription_{engine_.observers(), *this};
};

}  // namespace remat::internal
