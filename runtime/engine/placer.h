// Chooses where in the arena a block goes, and moves others to open a hole for it.
//
// Moves alone can always join the free bytes, unless some blocks are *anchored*: a kernel, a collective or the program
// has a raw pointer to them. The Placer then empties one stretch between the anchors.
#pragma once

#include <remat/allocator/window.h>
#include <remat/runtime/engine/evictor.h>
#include <remat/runtime/engine/shortage.h>

#include <functional>

namespace remat::internal {

class Placer final : private Tenants {
 public:
  Placer(Residency& residency, Evictor& evictor, const Shortages& shortages, Advisor* const& advisor)
      : residency_(residency), arena_(residency.arena), evictor_(evictor), shortages_(shortages), advisor_(advisor) {}

  // Frees `bytes` in total. Throws OutOfMemory, naming the value that they are for.
  void make_room(size_t bytes, const Value& purpose);
  // The hint for a result that no plan places.
  size_t usual_place(size_t bytes) const;
  // Gives the value a block. It is not resident until it has been filled.
  void place(Value* value, size_t hint);
  // Places an absent value that is on the host, and starts to fill it.
  void fetch(Value* value);
  // The same, ahead of need: false, with nothing evicted, if there is no room.
  bool try_to_fetch(Value* value, size_t hint);

  // Opens a hole of this size by moves, or else the largest that moves can.
  void join_holes(size_t bytes);
  // Returns the start of a hole of this size, or else of the largest. If need be, all blocks move up to open it.
  size_t vacate(size_t bytes);
  // Moves the value up among the lasting ones if there is room there. An anchor does the least harm at the top.
  void move_to_lasting(Value* value);
  // Evicts and moves to fit, or throws OutOfMemory and loses nothing. An anchored block must lie wholly on one side of
  // the new end. Above it, the block leaves the arena with its bytes untouched, and its value is good only to release.
  void resize(size_t capacity);

  // See Engine::lend.
  void lend(Value* value, std::function<void()> join);
  void end_loan(const Value* value);
  // False if there were none.
  bool end_loans();

  // Makes the n-th placement from now throw OutOfMemory; 0 for none. Returns what was left of the last such count.
  uint64_t fail_placement(uint64_t n) { return std::exchange(placements_until_failure_, n); }
  // Whether the last attempt to make room was that one. Such a failure is never retried.
  bool failure_was_planted() const { return failure_was_planted_; }

 private:
  struct Loan {
    Value* value;
    std::function<void()> join;
  };

  bool has_hole(size_t bytes) const { return arena_.best_hole_outside(bytes, 0, 0) != nullptr; }
  Block* find_block(Value* value, size_t hint);
  void open_hole_between_copies(size_t bytes);
  void force_hole(size_t bytes, const Value& purpose);
  bool empty_any_stretch(size_t bytes);
  bool empty_out(size_t begin, size_t end, size_t bytes);
  std::vector<Value*> anchored_above(size_t capacity) const;
  void fit_below(size_t capacity);
  bool move_below(size_t capacity);

  double eviction_price(const Block& block, double ceiling) override;
  void evict(Block* block) override { residency_.evict(tenant(block)); }
  void move(Block* block, Block* hole, size_t offset) override { residency_.move(block, hole, offset); }

  Residency& residency_;
  Arena& arena_;
  Evictor& evictor_;
  const Shortages& shortages_;
  Advisor* const& advisor_;
  std::vector<Loan> loans_;  // the oldest first
  uint64_t placements_until_failure_ = 0;
  bool failure_was_planted_ = false;
};

}  // namespace remat::internal
