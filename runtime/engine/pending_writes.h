// Writes that the program has asked for, and that have not run yet.
//
// An optimizer's step has short kernels and long copies, and a forward pass has long kernels. So a part of the step
// whose operands are on the host waits here, and runs just before the first op that reads its weights:
//
//     link      |- fetch part 1 -|- fetch part 2 -|- fetch part 3 -|
//     device                     |1|-- layer 1 --||2|-- layer 2 --||3| ...
//
// Every use of a value first finishes the writes that it must follow, so the program cannot tell the difference. This
// class only keeps the order; engine_pending.cc runs them.
#pragma once

#include <remat/runtime/engine/lineage.h>

#include <array>
#include <list>
#include <vector>

namespace remat::internal {

struct PendingWrite {
  Recipe* recipe;  // it has no inputs until it runs; null once the host's processor has been given it
  std::vector<Value*> inputs;
  std::vector<Value*> state;
  bool may_run_on_host;

  std::array<std::span<Value* const>, 2> operands() const { return {inputs, state}; }
};

class PendingWrites {
 public:
  using Entry = std::list<PendingWrite>::iterator;
  struct Uses {
    uint32_t reads = 0;
    uint32_t writes = 0;

    bool any() const { return reads + writes > 0; }
  };

  explicit PendingWrites(Lineage& lineage) : uses_(lineage.values(), true) {}

  // The oldest first.
  std::list<PendingWrite>& all() { return writes_; }
  const std::list<PendingWrite>& all() const { return writes_; }
  const Uses& uses(const Value& value) const { return uses_[value]; }

  void add(PendingWrite write);
  PendingWrite take(Entry entry);
  // Those that must run before a call that reads and writes these values, in order.
  std::vector<Entry> before(std::span<Value* const> read, std::span<Value* const> written);
  // This one, after those that it must follow.
  std::vector<Entry> up_to(Entry entry);

 private:
  std::vector<Entry> before(Entry end, std::span<Value* const> read, std::span<Value* const> written);

  std::list<PendingWrite> writes_;
  PerValue<Uses> uses_;
};

}  // namespace remat::internal
