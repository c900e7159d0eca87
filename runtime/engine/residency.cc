#include <remat/runtime/engine/residency.h>

#include <remat/allocator/score.h>

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <utility>

namespace remat::internal {

Residency::Residency(Lineage& lineage, const Observers& observers, Memory& memory, size_t capacity)
    : lineage_(lineage),
      observers_(observers),
      memory_(memory),
      arena_(capacity),
      patience_(lineage),
      claims_(lineage.values()),
      candidates_(lineage, arena_, patience_, claims_),
      host_(lineage, observers, counters_, now_ns_),
      itinerary_(lineage) {}

void Residency::make_room(size_t bytes, const Value& purpose) {
  failure_was_planted_ = false;
  if (arena_.free_bytes() >= bytes) return;
  if (bytes <= (uses_host_ ? arena_.capacity() : room())) {
    if (uses_host_ ? free_with_host(bytes, false) : evict_at_least(bytes - arena_.free_bytes())) return;
    if (patience_.searched_too_long()) throw_out_of_memory(patience_.complaint(), bytes, arena_.capacity());
  }
  throw_does_not_fit(bytes, purpose);
}

// Victims are chosen one by one, each seeing the earlier ones as absent. A late, large victim can make early ones
// needless, and those are spared. If there are too few, nothing is evicted.
bool Residency::evict_at_least(size_t bytes) {
  absl::InlinedVector<Value*, 8> victims;
  size_t total = 0;
  const size_t room = candidates_.room();
  {
    const absl::Cleanup restore = [&] {
      for (Value* victim : victims) {
        victim->resident = true;
        candidates_.add(victim);
      }
    };
    while (total < bytes) {
      Value* victim = candidates_.choose(now_ns_, bytes - total, room);
      if (victim == nullptr) return false;
      patience_.count_victim();
      victims.push_back(victim);
      victim->resident = false;
      candidates_.remove(victim);
      total += victim->bytes;
    }
  }
  for (auto victim = victims.rbegin(); victim != victims.rend(); ++victim) {
    if (total - (*victim)->bytes >= bytes) total -= std::exchange(*victim, nullptr)->bytes;
  }
  for (Value* victim : victims) {
    if (victim != nullptr) is_worth_sending(victim) ? offload(victim) : evict(victim);
  }
  return true;
}

// Small values (statistics, losses) sit with the lasting ones, where they split no large hole.
size_t Residency::usual_place(size_t bytes) const {
  const bool small = bytes <= std::min(arena_.capacity() / 8192, size_t{256} << 10U);
  return small ? PlacementHint::kWithLasting : PlacementHint::kAnywhere;
}

void Residency::place(Value* value, size_t hint) {
  if (placements_until_failure_ > 0 && --placements_until_failure_ == 0) {
    failure_was_planted_ = true;
    throw_out_of_memory("a test made this request fail", value->bytes, arena_.capacity());
  }
  make_room(value->bytes, *value);
  place_in_room(value, hint);
}

void Residency::place_in_room(Value* value, size_t hint) {
  const Lifetime lifetime = hint == PlacementHint::kWithLasting ? Lifetime::kLasting : Lifetime::kTransient;
  if (hint < arena_.capacity()) value->block = arena_.allocate_at(hint, value->bytes, value);
  if (value->block == nullptr) value->block = arena_.allocate(value->bytes, lifetime, value);
  if (value->block == nullptr && may_be_copying()) {
    open_hole_between_copies(value->bytes);
    value->block = arena_.allocate(value->bytes, lifetime, value);
  }
  if (value->block == nullptr) {
    open_hole(arena_, value->bytes, *this);
    if (arena_.best_hole_outside(value->bytes, 0, 0) == nullptr) force_hole(value->bytes, *value);
    value->block = arena_.allocate(value->bytes, lifetime, value);
  }
  try {
    memory_.commit(value->block->offset, value->bytes);
  } catch (...) {
    arena_.release(std::exchange(value->block, nullptr));
    throw;
  }
  counters_.peak_bytes = std::max(counters_.peak_bytes, arena_.used_bytes());
  observers_.tell<&Observer::on_place>(*value);
}

void Residency::mark_filled(Value* value) {
  touch(value);
  value->was_computed = true;
  if (std::exchange(value->resident, true)) return;
  if (value->is_evictable()) candidates_.add(value);
  host_.note_residence(*value);
}

void Residency::drop(Value* value) {
  if (value->block == nullptr) return;
  host_.settle(*value);
  observers_.tell<&Observer::on_drop>(*value);
  if (std::exchange(value->resident, false) && value->is_evictable()) candidates_.remove(value);
  host_.note_residence(*value);
  memory_.discard(value->block->offset, value->bytes);
  arena_.release(std::exchange(value->block, nullptr));
}

void Residency::evict(Value* value) {
  if (value->block != nullptr && value->block->anchors > 0) return;
  if (value->live) {
    ++counters_.evictions;
    counters_.evicted_bytes += value->bytes;
    observers_.tell<&Observer::on_evict>(*value);
  }
  drop(value);
}

void Residency::hand_over(Value* from, Value* to) {
  host_.settle(*from);
  candidates_.remove(from);
  from->resident = false;
  to->block = std::exchange(from->block, nullptr);
  to->block->owner = to;
  observers_.tell<&Observer::on_hand_over>(*from, *to);
}

void Residency::resize(size_t capacity) {
  capacity = align_down(capacity);
  patience_.begin_op(now_ns_);
  size_t limit = capacity;
  for (const Value* leaving : anchored_above(capacity)) limit += leaving->bytes;
  if (arena_.used_bytes() > limit) {
    const bool fits = uses_host_ ? free_with_host(arena_.capacity() - limit, false)
                                 : unevictable_bytes() <= limit && evict_at_least(arena_.used_bytes() - limit);
    if (!fits) throw_over_capacity(capacity);
  }
  settle_all();
  if (capacity != arena_.capacity()) {
    compact(arena_, *this);
    if (arena_.has_anchors()) fit_below(capacity);
    arena_.resize(capacity);
  }
  counters_.peak_bytes = arena_.used_bytes();
}

void Residency::join_holes(size_t bytes) {
  bytes = std::min(bytes, arena_.joinable_bytes());
  if (bytes > 0 && arena_.best_hole_outside(bytes, 0, 0) == nullptr) open_hole(arena_, bytes, *this);
}

size_t Residency::vacate(size_t bytes) {
  const Block* lowest = arena_.lowest();
  if (lowest == nullptr || (lowest->is_hole() && lowest->bytes >= bytes)) return 0;
  std::vector<Block*> largest = arena_.largest_holes(1);
  if (!arena_.has_anchors() || largest.empty() || largest[0]->bytes < bytes) {
    compact_upwards(arena_, *this);
    largest = arena_.largest_holes(1);
  }
  return largest.empty() ? 0 : largest[0]->offset;
}

size_t Residency::unevictable_bytes() const {
  size_t bytes = 0;
  for (const Block* block = arena_.lowest(); block != nullptr; block = block->above) {
    const Value* value = tenant(block);
    if (value != nullptr && (!value->is_evictable() || claims_[*value].pins > 0)) bytes += block->bytes;
  }
  return bytes;
}

std::vector<const Value*> Residency::placed_values() const {
  std::vector<const Value*> values;
  for (const Block* block = arena_.lowest(); block != nullptr; block = block->above) {
    if (!block->is_hole()) values.push_back(tenant(block));
  }
  return values;
}

double Residency::eviction_price(const Block& block, double ceiling) {
  Value& value = *tenant(&block);
  const Claim& claim = claims_[value];
  if (!is_short_ || on_plan_ || !value.is_evictable() || claim.pins > 0 || claim.urgency > 0 || block.anchors > 0)
    return kInfinity;
  return candidates_.price_in_a_window(value, ceiling);
}

void Residency::evict(Block* block) { evict(tenant(block)); }

void Residency::move(Block* block, Block* hole, size_t offset) {
  Value* value = tenant(block);
  const size_t from = block->offset;
  const size_t bytes = block->bytes;
  memory_.commit(offset, bytes);
  if (value->resident) {
    host_.settle(*value);
    memory_.copy(offset, from, bytes);
    ++counters_.moves;
    counters_.moved_bytes += bytes;
    counters_.overhead_ns += move_cost_ns(bytes);
    host_.note_move(move_cost_ns(bytes));
  }
  const size_t vacated = std::min(bytes, offset < from ? from - offset : offset - from);
  memory_.discard(offset < from ? from + bytes - vacated : from, vacated);
  if (hole == nullptr) {
    value->block = arena_.carve(arena_.release(block), offset, bytes, value);
  } else {
    value->block = arena_.carve(hole, offset, bytes, value);
    arena_.release(block);
  }
  observers_.tell<&Observer::on_move>(*value);
}

}  // namespace remat::internal
