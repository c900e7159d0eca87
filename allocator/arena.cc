#include <remat/allocator/arena.h>

#include <algorithm>
#include <cassert>
#include <utility>

namespace remat::internal {

Arena::Arena(size_t capacity) { resize(capacity); }

Block* Arena::allocate(size_t bytes, Lifetime lifetime, void* owner) {
  if (lifetime == Lifetime::kTransient) {
    Block* hole = best_hole(Lifetime::kTransient, bytes);
    if (hole == nullptr) hole = best_hole(Lifetime::kLasting, bytes);
    return hole == nullptr ? nullptr : carve(hole, hole->offset, bytes, owner);
  }
  Block* hole = best_hole(Lifetime::kLasting, bytes);
  if (hole == nullptr) {
    Block* border = lasting_floor_ == nullptr ? highest_ : lasting_floor_->below;
    if (border != nullptr && border->is_hole() && border->bytes >= bytes) {
      lasting_floor_ = carve(border, border->end() - bytes, bytes, owner);
      return lasting_floor_;
    }
    hole = best_hole(Lifetime::kTransient, bytes);
  }
  return hole == nullptr ? nullptr : carve(hole, hole->end() - bytes, bytes, owner);
}

Block* Arena::allocate_at(size_t offset, size_t bytes, void* owner) {
  for (const HoleIndex& holes : holes_) {
    const auto found = std::find_if(holes.lower_bound({bytes, 0, nullptr}), holes.end(), [&](const HoleKey& hole) {
      return hole.offset <= offset && offset + bytes <= hole.offset + hole.bytes;
    });
    if (found != holes.end()) return carve(found->block, offset, bytes, owner);
  }
  return nullptr;
}

Block* Arena::carve(Block* hole, size_t offset, size_t bytes, void* owner) {
  assert(hole->is_hole() && bytes > 0 && offset >= hole->offset && offset + bytes <= hole->end());
  unindex(hole);
  if (offset > hole->offset) index(insert_between(hole->below, hole, hole->offset, offset - hole->offset));
  if (offset + bytes < hole->end()) {
    index(insert_between(hole, hole->above, offset + bytes, hole->end() - offset - bytes));
  }
  hole->offset = offset;
  hole->bytes = bytes;
  hole->owner = owner;
  used_bytes_ += bytes;
  return hole;
}

Block* Arena::release(Block* block) {
  assert(!block->is_hole());
  used_bytes_ -= block->bytes;
  block->owner = nullptr;
  if (std::exchange(block->anchors, 0) > 0) --anchored_blocks_;
  if (Block* above = block->above; above != nullptr && above->is_hole()) {
    unindex(above);
    block->bytes += above->bytes;
    erase(above);
  }
  if (Block* below = block->below; below != nullptr && below->is_hole()) {
    unindex(below);
    block->offset = below->offset;
    block->bytes += below->bytes;
    erase(below);
  }
  if (block == lasting_floor_) lasting_floor_ = block->above;
  index(block);
  return block;
}

void Arena::resize(size_t capacity) {
  capacity_ = align_down(capacity);
  if (highest_ != nullptr && highest_->is_hole()) erase(highest_);
  const size_t top = highest_ == nullptr ? 0 : highest_->end();
  assert(top <= capacity_);
  if (top < capacity_) insert_between(highest_, nullptr, top, capacity_ - top);
  lasting_floor_ = nullptr;
  index_all_holes();
}

void Arena::mark_all_lasting() {
  const std::vector<Block*> largest = largest_holes(1);
  lasting_floor_ = largest.empty() ? lowest_ : largest[0]->above;
  index_all_holes();
}

std::vector<Stretch> Arena::stretches() const {
  std::vector<Stretch> all;
  for (Block* block = lowest_; block != nullptr; block = block->above) {
    if (block->anchors > 0) continue;
    if (all.empty() || all.back().end != block->offset) all.push_back({block, 0, 0});
    all.back().end = block->end();
    if (block->is_hole()) all.back().free_bytes += block->bytes;
  }
  std::stable_sort(all.begin(), all.end(),
                   [](const Stretch& a, const Stretch& b) { return a.free_bytes > b.free_bytes; });
  return all;
}

size_t Arena::joinable_bytes() const {
  return has_anchors() && free_bytes() > 0 ? stretches().front().free_bytes : free_bytes();
}

void Arena::index_all_holes() {
  for (HoleIndex& holes : holes_) holes.clear();
  for (Block* block = lowest_; block != nullptr; block = block->above) {
    if (block->is_hole()) index(block);
  }
}

Block* Arena::best_hole_outside(size_t bytes, size_t begin, size_t end) const {
  Block* best = nullptr;
  for (const HoleIndex& holes : holes_) {
    const auto found = std::find_if(holes.lower_bound({bytes, 0, nullptr}), holes.end(), [&](const HoleKey& hole) {
      return hole.offset >= end || hole.offset + hole.bytes <= begin;
    });
    if (found != holes.end() && (best == nullptr || found->bytes < best->bytes)) best = found->block;
  }
  return best;
}

std::vector<Block*> Arena::largest_holes(size_t count) const {
  std::vector<Block*> largest;
  largest.reserve(count);
  auto low = holes_[0].rbegin();
  auto high = holes_[1].rbegin();
  while (largest.size() < count && (low != holes_[0].rend() || high != holes_[1].rend())) {
    const bool take_low = high == holes_[1].rend() || (low != holes_[0].rend() && *high < *low);
    largest.push_back((take_low ? low++ : high++)->block);
  }
  return largest;
}

Arena::HoleIndex& Arena::index_of(const Block* hole) {
  const bool lasting = lasting_floor_ != nullptr && hole->offset > lasting_floor_->offset;
  return holes_[static_cast<size_t>(lasting ? Lifetime::kLasting : Lifetime::kTransient)];
}

void Arena::index(Block* hole) { index_of(hole).insert({hole->bytes, hole->offset, hole}); }

void Arena::unindex(Block* hole) { index_of(hole).erase({hole->bytes, hole->offset, hole}); }

Block* Arena::best_hole(Lifetime zone, size_t bytes) const {
  const HoleIndex& holes = holes_[static_cast<size_t>(zone)];
  const auto found = holes.lower_bound({bytes, 0, nullptr});
  return found == holes.end() ? nullptr : found->block;
}

Block* Arena::insert_between(Block* below, Block* above, size_t offset, size_t bytes) {
  Block* block = blocks_.acquire();
  *block = {.offset = offset, .bytes = bytes, .below = below, .above = above};
  (below == nullptr ? lowest_ : below->above) = block;
  (above == nullptr ? highest_ : above->below) = block;
  return block;
}

void Arena::erase(Block* block) {
  (block->below == nullptr ? lowest_ : block->below->above) = block->above;
  (block->above == nullptr ? highest_ : block->above->below) = block->below;
  blocks_.recycle(block);
}

}  // namespace remat::internal
