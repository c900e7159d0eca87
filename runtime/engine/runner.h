// Runs a recipe, first recomputing whatever it needs.
//
// Say that the program asks for e = op(b, d), and that b and the a that it was made from have been evicted. The runner
// lays the whole rebuild out as a stack of frames, one for each recipe that must run, and works from the top:
//
//     frame 3    a = op()        runs first
//     frame 2    b = op(a)       wants a, with urgency 2
//     frame 1    e = op(b, d)    wants b and d, with urgency 1; this is the program's own op
//
// Why a stack, and not a recursion? A chain may be thousands of ops long. And a recursion finishes one input before it
// looks at the next, so an ancestor that two inputs share may be made, evicted and made again, at every level. Frames
// in the original order run each ancestor once, in no more memory than the first pass took.
//
// Why is d wanted, and not pinned? Pinning all that the stack waits for could fill the arena. A wanted value may still
// be evicted, though only after all others, and the least urgent first. Its frame then finds it missing when it comes
// to the top, and pushes frames for it. Only a running recipe's operands are pinned, and the inputs of a frame that
// keep evicting each other.
//
// A value on the host ends a rebuild as a resident one does. It is fetched last, just before the frame that reads it.
//
// A released value that came back on the way, as a may have, is dropped at the end, unless another evicted value is
// made from it. The ThrashGuard says when a rebuild has gone on too long.
#pragma once

#include <remat/runtime/engine/lineage.h>
#include <remat/runtime/engine/prefetcher.h>

#include <span>
#include <vector>

namespace remat::internal {

// An exception leaves no pin and no block behind.
class Runner {
 public:
  Runner(Lineage& lineage, Residency& residency, Placer& placer, Prefetcher& prefetcher, const Shortages& shortages,
         const Observers& observers, Memory& memory)
      : lineage_(lineage),
        residency_(residency),
        placer_(placer),
        prefetcher_(prefetcher),
        shortages_(shortages),
        observers_(observers),
        memory_(memory) {}

  // Makes all of `values` resident at once.
  void materialize(std::span<Value* const> values);
  // The recipe's first run. `state` is resident, and the task may write it.
  void run_first(Recipe* recipe, std::span<Value* const> state, PlacementHints hints);
  // Runs it again, as a plan says.
  void recompute(Recipe* recipe, PlacementHints hints);
  // Whether the task that is running has run before.
  bool is_recomputing() const { return is_recomputing_; }
  // The first runs whose task has been started, whether or not it ended.
  uint64_t runs_begun() const { return runs_begun_; }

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
  void fetch_inputs();
  void rebuild_inputs();
  void await_operands(const Recipe& recipe, std::span<Value* const> written, std::span<Value* const> state,
                      UseOrder::Use use);
  void run(Recipe* recipe, std::span<Value* const> state, PlacementHints hints, bool first_run);
  void run_anchored(Recipe& recipe, const Placement& placement, std::span<Value* const> written,
                    std::span<Value* const> state);
  bool can_overwrite(const Recipe& recipe, bool first_run) const;
  void drop_revived();

  Lineage& lineage_;
  Residency& residency_;
  Placer& placer_;
  Prefetcher& prefetcher_;
  const Shortages& shortages_;
  const Observers& observers_;
  Memory& memory_;
  bool is_recomputing_ = false;
  uint64_t runs_begun_ = 0;
  std::vector<Frame> frames_;
  std::vector<Wanted> wanted_;
  std::vector<Value*> revived_;  // released values that were recomputed or read on the way to others
};

}  // namespace remat::internal
