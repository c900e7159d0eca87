// An arena is the address range [0, capacity), cut into blocks. It deals in offsets and never touches memory.
//
// Invariants:
// - The blocks tile the range, and every offset and size is a multiple of kAlignment.
// - No two holes (free blocks) are adjacent.
// - Lasting blocks grow down from the top and transient ones up from the bottom, so that weights do not split the
//   space that activations reuse. Either kind takes the other's holes before a request fails.
// - An anchored block keeps its offset. The anchors cut the arena into *stretches*, within which all blocks can move.
#pragma once

#include <absl/container/btree_set.h>

#include <remat/allocator/pool.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace remat::internal {

inline constexpr size_t kAlignment = 256;

constexpr size_t align_up(size_t bytes, size_t unit = kAlignment) { return (bytes + unit - 1) / unit * unit; }
constexpr size_t align_down(size_t bytes, size_t unit = kAlignment) { return bytes / unit * unit; }

enum class Lifetime { kTransient, kLasting };

struct Block {
  size_t offset = 0;
  size_t bytes = 0;
  Block* below = nullptr;
  Block* above = nullptr;
  void* owner = nullptr;  // null for a hole
  uint32_t anchors = 0;

  bool is_hole() const { return owner == nullptr; }
  size_t end() const { return offset + bytes; }
};

struct Stretch {
  Block* lowest;
  size_t end;
  size_t free_bytes;
};

class Arena {
 public:
  explicit Arena(size_t capacity);

  // Returns null when no hole is large enough. `bytes` is a positive multiple of kAlignment.
  Block* allocate(size_t bytes, Lifetime lifetime, void* owner);
  // Returns null unless [offset, offset + bytes) is free.
  Block* allocate_at(size_t offset, size_t bytes, void* owner);
  // Takes [offset, offset + bytes) out of `hole`, which contains it.
  Block* carve(Block* hole, size_t offset, size_t bytes, void* owner);
  // Returns the hole that the block's bytes are now part of.
  Block* release(Block* block);
  // Every block in use must end at or below the new capacity.
  void resize(size_t capacity);

  // Makes all that lies above the largest hole the lasting zone.
  void mark_all_lasting();

  bool is_lasting(const Block& block) const {
    return lasting_floor_ != nullptr && block.offset >= lasting_floor_->offset;
  }
  // Makes the block part of that zone, if it lies just below.
  void extend_lasting_zone(Block* block) {
    if (block->above == lasting_floor_) lasting_floor_ = block;
  }

  // Anchors are counted. Releasing a block lifts all of its own.
  void anchor(Block* block) { anchored_blocks_ += block->anchors++ == 0 ? 1 : 0; }
  void unanchor(Block* block) { anchored_blocks_ -= --block->anchors == 0 ? 1 : 0; }
  bool has_anchors() const { return anchored_blocks_ > 0; }
  // Those with the most free bytes first.
  std::vector<Stretch> stretches() const;
  // The largest hole that moves alone could open.
  size_t joinable_bytes() const;

  // The smallest hole of at least `bytes` that lies outside [begin, end), or null.
  Block* best_hole_outside(size_t bytes, size_t begin, size_t end) const;
  // Up to `count` holes, largest first.
  std::vector<Block*> largest_holes(size_t count) const;

  Block* lowest() const { return lowest_; }
  Block* highest() const { return highest_; }
  size_t capacity() const { return capacity_; }
  size_t used_bytes() const { return used_bytes_; }
  size_t free_bytes() const { return capacity_ - used_bytes_; }

 private:
  struct HoleKey {
    size_t bytes;
    size_t offset;
    Block* block;
    bool operator<(const HoleKey& other) const {
      return bytes != other.bytes ? bytes < other.bytes : offset < other.offset;
    }
  };
  using HoleIndex = absl::btree_set<HoleKey>;

  HoleIndex& index_of(const Block* hole);
  void index_all_holes();
  void index(Block* hole);
  void unindex(Block* hole);
  Block* best_hole(Lifetime zone, size_t bytes) const;
  Block* insert_between(Block* below, Block* above, size_t offset, size_t bytes);
  void erase(Block* block);

  Pool<Block> blocks_;
  std::array<HoleIndex, 2> holes_;  // by the zone that they lie in
  Block* lowest_ = nullptr;
  Block* highest_ = nullptr;
  Block* lasting_floor_ = nullptr;  // the lowest block of the lasting zone; null while that zone is empty
  size_t capacity_ = 0;
  size_t used_bytes_ = 0;
  size_t anchored_blocks_ = 0;
};

}  // namespace remat::internal
