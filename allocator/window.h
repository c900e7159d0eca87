// Turns scattered free bytes into one hole, by clearing the cheapest window of neighbouring blocks.
//
// A block in the window is evicted, moved to a hole outside it, or slid to the window's lower end. Every block can
// move, so a request succeeds whenever the arena has enough free bytes in total.
#pragma once

#include <remat/allocator/arena.h>

#include <cstddef>

namespace remat::internal {

// The owners of an arena's blocks.
class Tenants {
 public:
  virtual ~Tenants() = default;
  // In nanoseconds; infinite if the block cannot be evicted. Any price above `ceiling` may stand for a higher one.
  virtual double eviction_price(const Block& block, double ceiling) = 0;
  // Releases the block from the arena.
  virtual void evict(Block* block) = 0;
  // Moves the block to `offset`, which lies in `hole`; with a null hole, it lies in the block or a hole beside it.
  virtual void move(Block* block, Block* hole, size_t offset) = 0;
};

// Requires arena.free_bytes() >= bytes. Afterwards some hole has at least `bytes`.
void open_hole(Arena& arena, size_t bytes, Tenants& tenants);

// Slides every block down, leaving one hole at the top.
void compact(Arena& arena, Tenants& tenants);
// Slides every block up, leaving one hole at the bottom. They all count as lasting from then on.
void compact_upwards(Arena& arena, Tenants& tenants);

}  // namespace remat::internal
