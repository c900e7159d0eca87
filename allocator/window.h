// Turns scattered free bytes into one hole, by clearing the cheapest *window*: a run of neighbouring blocks and holes.
//
// Here seven units are free, and a request needs six in one piece:
//
//     before    AAAA..BB..CCDDDDDD.EEEE..
//                   [----]  the window
//     after     AAAA......CCDDDDDD.EEEEBB        B was relocated
//
// Each block in a window meets one of three ends, which are all priced in nanoseconds:
//
// - It is evicted. That gains its bytes, and costs its recomputation.
// - It is relocated to a hole outside. That gains its bytes too, and costs a copy.
// - It slides to the window's lower end. That costs a copy and gains nothing, but joins the holes on its two sides.
//
// Sliding is always possible, so a request succeeds whenever the arena has enough free bytes in total. That is why
// fragmentation can cost time, but never causes a failure. The exception is an anchored block, which no window can
// pass.
//
// Pricing every window would take too long for something that may happen at each op. So windows grow outwards from the
// few largest holes, in a few ways each, and one is given up as soon as it costs more than the best so far.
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

// Requires arena.free_bytes() >= bytes. Afterwards some hole has at least `bytes`, unless anchors are in the way.
void open_hole(Arena& arena, size_t bytes, Tenants& tenants);

// Slides every block down, leaving one hole at the top of each stretch.
void compact(Arena& arena, Tenants& tenants);
// The same for the blocks in [begin, end).
void compact_within(Arena& arena, size_t begin, size_t end, Tenants& tenants);
// Slides every block up, leaving one hole at the bottom of each stretch. Those above the largest count as lasting.
void compact_upwards(Arena& arena, Tenants& tenants);

}  // namespace remat::internal
