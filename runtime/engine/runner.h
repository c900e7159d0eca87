#pragma once

#include <remat/runtime/engine/lineage.h>
#include <remat/runtime/engine/residency.h>

#include <span>
#include <vector>

namespace remat::internal {

// Runs recipes, first recomputing whatever they need. An exception leaves no pin and no block behind.
class Runner {
 public:
  Runner(Lineage& lineage, Residency& residency, Memory& memory)
      : lineage_(lineage), residency_(residency), memory_(memory) {}

  // Makes all of `values` resident at once.
  void materialize(std::span<Value* const> values);
  // The recipe's first run. `state` is resident, and the task may write it.
  void run_first(Recipe* recipe, std::span<Value* const> state, PlacementHints hints);
  // Runs it again, as a plan says.
  void recompute(Recipe* recipe, PlacementHints hints);

 private:
  // A recipe waiting for its inputs, which are wanted_[begin..], up to the next frame's. Frames run last first.
  struct Frame {
    Recipe* recipe;
    size_t begin;
    size_t rebuilds = 0;
  };
  struct Wanted {
    Value* value;
    uint32_t former_urgency;
    bool pinned = false;
  };
  class Cleanup;

  void push_frame(Recipe* recipe);
  void want(Value* value);
  void pin_resident_inputs();
  void pop_frame();
  bool lacks_input() const;
  void push_absent_ancestry();
  void rebuild_inputs();
  void run(Recipe* recipe, std::span<Value* const> state, PlacementHints hints, bool first_run);
  bool can_overwrite(const Recipe& recipe, bool first_run) const;
  void drop_revived();

  Lineage& lineage_;
  Residency& residency_;
  Memory& memory_;
  std::vector<Frame> frames_;
  std::vector<Wanted> wanted_;
  std::vector<Value*> revived_;  // released values that were recomputed or read on the way to others
};

}  // namespace remat::internal
