// What it takes to live with blocks that cannot move, because a raw pointer to them is out.
#include <remat/runtime/engine/residency.h>

#include <absl/cleanup/cleanup.h>

#include <algorithm>

namespace remat::internal {

void Residency::anchor(Value* value) {
  if (value->block == nullptr) return;
  arena_.anchor(value->block);
  ++claims_[*value].pins;
}

void Residency::unanchor(Value* value) {
  if (value->block == nullptr) return;
  arena_.unanchor(value->block);
  --claims_[*value].pins;
}

void Residency::move_to_lasting(Value* value) {
  if (value->block == nullptr || value->block->anchors > 0 || arena_.is_lasting(*value->block)) return;
  Block* place = arena_.allocate(value->bytes, Lifetime::kLasting, value);
  if (place == nullptr) return;
  const size_t offset = place->offset;
  const bool is_higher = offset > value->block->offset;
  Block* hole = arena_.release(place);
  if (!is_higher) return;
  move(value->block, hole, offset);
  arena_.extend_lasting_zone(value->block);
}

// When memory is short, loans keep to a share of it, since what is lent can neither make way nor leave for the host.
void Residency::lend(Value* value, std::function<void()> join) {
  loans_.push_back({value, std::move(join)});
  anchor(value);
  size_t bytes = 0;
  for (const Loan& loan : loans_) bytes += loan.value->bytes;
  while ((is_short_ || uses_host_) && loans_.size() > 1 && bytes > window_bytes()) {
    bytes -= loans_[0].value->bytes;
    end_loan(loans_[0].value);
  }
}

void Residency::end_loan(const Value* value) {
  const auto found = std::ranges::find(loans_, value, &Loan::value);
  if (found == loans_.end()) return;
  const Loan loan = std::move(*found);
  loans_.erase(found);
  const absl::Cleanup let_go = [&] { unanchor(loan.value); };
  loan.join();
}

bool Residency::end_loans() {
  const bool had_any = !loans_.empty();
  while (!loans_.empty()) end_loan(loans_[0].value);
  return had_any;
}

// Enough bytes are free, but anchors keep them apart. So one stretch between anchors is emptied as far as it takes.
void Residency::force_hole(size_t bytes, const Value& purpose) {
  if (end_loans()) open_hole(arena_, bytes, *this);
  if (arena_.best_hole_outside(bytes, 0, 0) != nullptr || empty_any_stretch(bytes)) return;
  if (uses_host_) {
    // Values in use can only leave a stretch by a move, for which they need a hole in another.
    offload_all();
    compact(arena_, *this);
    if (empty_any_stretch(bytes)) return;
  }
  throw_does_not_fit(bytes, purpose);
}

bool Residency::empty_any_stretch(size_t bytes) {
  std::vector<std::pair<size_t, size_t>> ranges;
  for (const Stretch& stretch : arena_.stretches()) ranges.emplace_back(stretch.lowest->offset, stretch.end);
  for (const auto& [begin, end] : ranges) {
    if (end - begin < bytes || !empty_out(begin, end, bytes)) continue;
    compact_within(arena_, begin, end, *this);
    return true;
  }
  return false;
}

// Frees `bytes` within the stretch [begin, end): by moves to other holes, then by the evictions that cost least for
// each byte, and last by way of the host.
bool Residency::empty_out(size_t begin, size_t end, size_t bytes) {
  std::vector<Value*> inside;
  size_t free = end - begin;
  for (const Block* block = arena_.lowest(); block != nullptr && block->offset < end; block = block->above) {
    if (block->is_hole() || block->offset < begin) continue;
    inside.push_back(tenant(block));
    free -= block->bytes;
  }
  std::stable_sort(inside.begin(), inside.end(), [](const Value* a, const Value* b) {
    return std::pair(a->is_evictable(), b->bytes) < std::pair(b->is_evictable(), a->bytes);
  });
  std::vector<std::pair<double, Value*>> victims;
  std::vector<Value*> staying;
  for (Value* value : inside) {
    if (free >= bytes) return true;
    if (Block* hole = arena_.best_hole_outside(value->bytes, begin, end)) {
      move(value->block, hole, hole->offset);
      free += value->bytes;
    } else if (value->is_evictable() && claims_[*value].pins == 0 && !is_irreplaceable(*value)) {
      victims.emplace_back(value->producer->cost_ns / static_cast<double>(value->bytes), value);
    } else {
      staying.push_back(value);
    }
  }
  std::stable_sort(victims.begin(), victims.end(), [](const auto& a, const auto& b) { return a.first < b.first; });
  for (const auto& [price, value] : victims) {
    if (free >= bytes) break;
    free += value->bytes;
    is_kept_for_a_rebuild(*value) ? offload(value) : evict(value);
  }
  return free >= bytes || offload_some_of(staying, bytes - free);
}

std::vector<Value*> Residency::anchored_above(size_t capacity) const {
  std::vector<Value*> values;
  for (const Block* block = arena_.highest(); block != nullptr && block->offset >= capacity; block = block->below) {
    if (block->anchors > 0) values.push_back(tenant(block));
  }
  return values;
}

// Sliding down is not enough when the holes lie below an anchor.
void Residency::fit_below(size_t capacity) {
  if (!move_below(capacity)) {
    for (Value* value : evictable_values()) evict(value);
    compact(arena_, *this);
    if (uses_host_ && !move_below(capacity)) {
      offload_all();
      compact(arena_, *this);
    }
    if (!move_below(capacity)) throw_over_capacity(capacity);
  }
  for (Value* leaving : anchored_above(capacity)) {
    observers_.tell<&Observer::on_drop>(*leaving);
    leaving->resident = false;
    arena_.release(std::exchange(leaving->block, nullptr));
  }
}

bool Residency::move_below(size_t capacity) {
  std::vector<Value*> too_high;
  for (const Block* block = arena_.highest(); block != nullptr && block->end() > capacity; block = block->below) {
    if (!block->is_hole() && block->anchors == 0) too_high.push_back(tenant(block));
  }
  std::stable_sort(too_high.begin(), too_high.end(),
                   [](const Value* a, const Value* b) { return a->bytes > b->bytes; });
  for (Value* value : too_high) {
    Block* hole = arena_.lowest();
    while (hole != nullptr && !(hole->is_hole() && hole->bytes >= value->bytes)) hole = hole->above;
    if (hole == nullptr || hole->offset + value->bytes > capacity) return false;
    move(value->block, hole, hole->offset);
  }
  return true;
}

}  // namespace remat::internal
