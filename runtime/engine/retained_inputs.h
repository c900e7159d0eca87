// A *retained input* is a value without lineage, such as an upload or the old version of a weight, that the program has
// released but that some recipe still reads. A plain device would have freed it. Its *dependents* are the nearest live
// values that are recomputed from it. Cutting their lineage frees it, and makes them unevictable instead:
//
//     upload (released) --> a (released) --> b (live) --> c (live)        the upload is retained; its dependent is b
//
// The engine keeps two invariants, in engine_retained.cc.
//
// 1. Retained inputs never cost a live value its place while a plain device would have room. Until the live values
//    alone pass the budget, nothing is evicted: these give way instead. So what fits a plain device fits with no
//    recomputation.
// 2. Those that share dependents hold less than the dependents do, so that evicting can gain more than retaining costs.
//    Others are freed at the next review. So retained inputs stay in proportion to the live values.
#pragma once

#include <absl/container/flat_hash_set.h>

#include <remat/runtime/engine/lineage.h>

#include <vector>

namespace remat::internal {

// Retained inputs whose lineage runs together, and all their dependents.
struct RetainedGroup {
  std::vector<Value*> inputs;
  std::vector<Value*> dependents;
  size_t retained_bytes = 0;
  size_t backing_bytes = 0;  // what the dependents' lineage is worth
  bool has_absent_dependent = false;

  // The one rule of gain.
  bool must_go() const;
};

class RetainedInputs {
 public:
  using Backing = absl::FunctionRef<size_t(const Value&)>;

  struct Survey {
    std::vector<Value*> to_cut;       // the dependents of the groups that must go
    std::vector<RetainedGroup> kept;  // the best backed first
  };

  void add(Value* value);
  // Does nothing if the value is not among them.
  void remove(Value* value);
  bool contains(Value* value) const { return values_.contains(value); }
  size_t count() const { return values_.size(); }
  size_t bytes() const { return bytes_; }

  // Groups them in one walk over the released values that follow them. A group is judged each time that it grows,
  // and the largest inputs join first, so a small one that feeds everything cannot shelter them.
  Survey survey(Lineage& lineage, Backing backing) const;

 private:
  absl::flat_hash_set<Value*> values_;
  size_t bytes_ = 0;
};

}  // namespace remat::internal
