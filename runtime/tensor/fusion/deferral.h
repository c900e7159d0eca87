// Puts elementwise ops off, so that a chain of them reaches the engine as one op: one kernel, one recipe and one cost.
//
//     elementwise op --> a deferred term                        any other op, or a read --> a sweep
//
// A sweep writes the terms that the op needs. It also decides on each new term that the program holds, as autograd
// holds what it saves. One that is no dearer to compute than to read, such as sigmoid(x), stays deferred, and becomes a
// part of whichever chain uses it. The rest are written. A term that nobody holds is never written, unless a chain has
// to be cut there.
//
// A deferred term keeps the values that it reads, and is written before any of them changes.
#pragma once

#include <remat/runtime/tensor/executor.h>
#include <remat/runtime/tensor/fusion/chain_builder.h>

namespace remat::internal {

// The context is locked around every call.
class Deferral {
 public:
  static constexpr int64_t kOff = INT64_MAX;
  // Smaller results are mostly statistics, whose chains would not repay compiling them.
  static constexpr int64_t kUsualLeastElements = 4096;
  static constexpr size_t kMostPatches = 8;

  Deferral(Context& context, int64_t least_elements) : context_(context), least_elements_(least_elements) {}
  void set_least_elements(int64_t count) { least_elements_ = count; }

  // These return false if the op must run now. `result` is new.
  bool try_to_defer(const OpPtr& op, TensorList inputs, Storage& result);
  bool try_to_defer_write(const OpPtr& op, TensorList inputs, const Tensor& target);
  // Whether a new tensor like this would be deferred.
  bool would_defer(const Spec& result);

  // Call before any other op, which will make `new_bytes`. Each of these tensors then has a value, and nothing deferred
  // reads the written ones. An elementwise op that needs none of that leaves the chains around it whole.
  void settle(TensorList read, TensorList written, size_t new_bytes = 0, bool is_elementwise = false);
  // Call when an op turns out to need `bytes` in all, with its workspace.
  void make_way(size_t bytes);
  // Call before the budget is set to this.
  void expect_budget(size_t bytes);
  Value* value_of(const Storage& storage, Access access);
  // Starts all the work that the program has asked for, and has not used yet. What does not fit stays deferred.
  void finish();

  // The storage has a term, and is about to be destroyed.
  void let_go(Storage& storage);

 private:
  using Terms = std::vector<std::shared_ptr<Term>>;

  // deferral.cc
  std::optional<Term::Operands> operands_for(TensorList inputs, size_t new_bytes, bool may_sweep);
  bool is_evicting();
  bool has_room(size_t bytes);
  bool fits_beside_unevictable(size_t bytes);
  size_t room_for(size_t bytes);
  std::shared_ptr<Term> make_term(const Spec& spec);
  std::shared_ptr<Term> make_deferred(const Spec& spec, const char* name, OpPtr op, Term::Operands operands);
  void hold(Storage& storage, std::shared_ptr<Term> term);
  void stop_owing(Term& term);
  void stop_deferring(Term& term);
  void review_written(Term& term);

  // sweep.cc
  bool expect(size_t new_bytes);
  void choose_for(Terms& chosen, const Storage& storage, bool writes);
  void choose_held_readers(Terms& chosen, const Term& term);
  void sweep_all();
  void sweep(const Terms& required, bool finishes = false);
  void write_all(Terms& terms);
  void write_in_turn(Terms& terms);
  void write_alone(Term& term, bool fuses);
  bool chain_is_affordable();
  void submit_chain();

  Context& context_;
  int64_t least_elements_;
  Fuser fuse_ = nullptr;
  ChainBuilder builder_;       // kept for its buffers
  std::list<Term*> deferred_;  // by serial
  uint64_t next_serial_ = 0;
  uint64_t swept_at_ = 0;       // the next serial, at the last sweep
  uint64_t first_unswept_ = 0;  // lower than that if older terms need another look
  uint64_t sweep_ = 1;
  size_t held_bytes_ = 0;  // of the deferred terms that the program holds
  size_t owed_bytes_ = 0;  // of those among them that no op has read
  bool is_tight_ = false;  // the held ones may not all fit
};

}  // namespace remat::internal
