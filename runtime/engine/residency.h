// Where each value's bytes are, and the steps from one place to another:
//
//                   send                  drop, with lineage
//     on the host  <-----  on the device  ----------------->  nowhere
//                  ----->                 <-----------------
//                  fetch                      recompute
//
// It keeps the arena, the host and their indexes in agreement, and chooses nothing. The Evictor chooses what leaves,
// the Prefetcher what is copied early, and the Placer where a block goes.
#pragma once

#include <remat/allocator/arena.h>
#include <remat/runtime/engine/candidates.h>
#include <remat/runtime/engine/host_tier.h>
#include <remat/runtime/engine/memory.h>
#include <remat/runtime/engine/use_order.h>

namespace remat::internal {

inline Value* tenant(const Block* block) { return static_cast<Value*>(block->owner); }

// The share of an arena for values that are on their way to or from the host.
constexpr size_t transit_bytes_in(size_t capacity) { return capacity / 8; }

class Residency {
 public:
  Residency(Lineage& lineage, const Observers& observers, Memory& memory, size_t capacity);

  // The value takes a block that has just been allocated for it. It is not resident until it has been filled.
  void occupy(Value* value, Block* block);
  void mark_filled(Value* value);
  // Fills the new block of a value that is on the host.
  void start_fetch(Value* value);
  // Frees the value's block, if it has one.
  void drop(Value* value);
  // The same, counted as an eviction. It passes over an anchored value.
  void evict(Value* value);
  // The same, after a copy to the host if it has none.
  void offload(Value* value);
  // The block leaves the arena, and its bytes are not touched.
  void abandon_block(Value* value);
  // `to` takes over the block of `from`, which becomes absent.
  void hand_over(Value* from, Value* to);
  // As Tenants::move.
  void move(Block* block, Block* hole, size_t offset);
  // Call when a resident value has gained lineage.
  void note_lineage(Value* value);
  // Takes a resident value's lineage away.
  void end_lineage(Value* value);
  // Call just before the value ceases to exist.
  void forget(Value* value);
  void settle_all();

  // While a value is anchored, it is neither moved nor evicted. These pass over a value that has no block.
  void anchor(Value* value);
  void unanchor(Value* value);
  void touch(const Value* value) { claims[*value].last_use_ns = now_ns; }

  // The bytes that would be free with every value evicted, and as many sent to the host as it takes.
  size_t room() const { return std::min(candidates.room() + host.room(), arena.capacity()); }
  size_t unevictable_bytes() const;
  bool is_irreplaceable(const Value& value) const { return candidates.is_irreplaceable(value, room()); }
  // Those that have a block, from the lowest address up.
  std::vector<const Value*> placed_values() const;
  // Whether copies may be under way, or soon will be.
  bool involves_host() const { return host.used_bytes() > 0 || (is_over_budget && host.has_budget()); }
  size_t transit_bytes() const { return transit_bytes_in(arena.capacity()); }
  // What each part of an op on many values should use, so that several are in transit at once.
  size_t part_bytes() const { return transit_bytes() / 4; }

  double now_ns = 0;  // the time of all the kernels so far
  // Whether the live values alone have passed the budget. Until then nothing is evicted for a hole, as on a plain
  // device.
  bool is_over_budget = false;
  Counters counters;
  Arena arena;
  ThrashGuard guard;
  PerValue<Claim> claims;
  Candidates candidates;  // the resident values with lineage
  HostTier host;
  PendingWrites pending;
  UseOrder order;  // the values without

 private:
  void note_change(Value* value);

  const Observers& observers_;
  Memory& memory_;
};

}  // namespace remat::internal
