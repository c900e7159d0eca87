#include <remat/runtime/engine/placer.h>

#include <absl/cleanup/cleanup.h>

#include <algorithm>

namespace remat::internal {
namespace {

constexpr int kMostEarlyExits = 2;

}  // namespace

void Placer::make_room(size_t bytes, const Value& purpose) {
  failure_was_planted_ = false;
  if (arena_.free_bytes() >= bytes) return;
  if (bytes <= residency_.room()) {
    if (evictor_.try_to_free({bytes - arena_.free_bytes()})) return;
    if (residency_.guard.searched_too_long()) shortages_.fail(residency_.guard.complaint(), bytes);
  }
  shortages_.fail_request(bytes, purpose);
}

// Small values (statistics, losses) sit with the lasting ones, where they split no large hole.
size_t Placer::usual_place(size_t bytes) const {
  const bool small = bytes <= std::min(arena_.capacity() / 8192, size_t{256} << 10U);
  return small ? PlacementHint::kWithLasting : PlacementHint::kAnywhere;
}

void Placer::place(Value* value, size_t hint) {
  if (placements_until_failure_ > 0 && --placements_until_failure_ == 0) {
    failure_was_planted_ = true;
    shortages_.fail("a test made this request fail", value->bytes);
  }
  make_room(value->bytes, *value);
  Block* block = find_block(value, hint);
  // The values that are needed last would soon leave anyway, which is better than a wait for a copy.
  for (int tries = 0; block == nullptr && tries < kMostEarlyExits && evictor_.is_streaming(); ++tries) {
    if (evictor_.try_to_free({.bytes = value->bytes, .idle_for_ns = 0})) block = find_block(value, hint);
  }
  if (block == nullptr) {
    open_hole(arena_, value->bytes, *this);
    if (!has_hole(value->bytes)) force_hole(value->bytes, *value);
    block = find_block(value, hint == PlacementHint::kWithLasting ? hint : PlacementHint::kAnywhere);
  }
  residency_.occupy(value, block);
}

// Null if that would take a wait for a copy, or more than moves.
Block* Placer::find_block(Value* value, size_t hint) {
  const Lifetime lifetime = hint == PlacementHint::kWithLasting ? Lifetime::kLasting : Lifetime::kTransient;
  Block* block = hint < arena_.capacity() ? arena_.allocate_at(hint, value->bytes, value) : nullptr;
  if (block == nullptr) block = arena_.allocate(value->bytes, lifetime, value);
  if (block != nullptr || residency_.host.used_bytes() == 0) return block;
  open_hole_between_copies(value->bytes);
  return arena_.allocate(value->bytes, lifetime, value);
}

void Placer::fetch(Value* value) {
  place(value, value->has_lineage ? PlacementHint::kAnywhere : PlacementHint::kWithLasting);
  // Making room may have cost it its spare copy.
  value->on_host ? residency_.start_fetch(value) : residency_.drop(value);
}

bool Placer::try_to_fetch(Value* value, size_t hint) {
  Block* block = arena_.free_bytes() >= value->bytes ? find_block(value, hint) : nullptr;
  if (block == nullptr) return false;
  residency_.occupy(value, block);
  residency_.start_fetch(value);
  return true;
}

// Moving a block would make the device wait for its copy, so those count as anchors.
void Placer::open_hole_between_copies(size_t bytes) {
  std::vector<Block*> busy;
  for (Block* block = arena_.lowest(); block != nullptr; block = block->above) {
    if (!block->is_hole() && tenant(block)->on_host && residency_.host.leaving_ns(*tenant(block)) > 0)
      arena_.anchor(busy.emplace_back(block));
  }
  const absl::Cleanup let_go = [&] {
    for (Block* block : busy) arena_.unanchor(block);
  };
  open_hole(arena_, bytes, *this);
}

double Placer::eviction_price(const Block& block, double ceiling) {
  Value& value = *tenant(&block);
  const Claim& claim = residency_.claims[value];
  const bool may_go = residency_.is_over_budget && value.is_evictable() && !advisor_->controls(value) &&
                      claim.pins == 0 && claim.urgency == 0 && block.anchors == 0;
  return may_go ? residency_.candidates.price_in_a_window(value, ceiling) : kInfinity;
}

void Placer::join_holes(size_t bytes) {
  if (bytes == 0 || has_hole(bytes)) return;
  bytes = std::min(bytes, arena_.joinable_bytes());
  if (bytes > 0) open_hole(arena_, bytes, *this);
}

size_t Placer::vacate(size_t bytes) {
  const Block* lowest = arena_.lowest();
  if (lowest == nullptr || (lowest->is_hole() && lowest->bytes >= bytes)) return 0;
  std::vector<Block*> largest = arena_.largest_holes(1);
  if (!arena_.has_anchors() || largest.empty() || largest[0]->bytes < bytes) {
    compact_upwards(arena_, *this);
    largest = arena_.largest_holes(1);
  }
  return largest.empty() ? 0 : largest[0]->offset;
}

void Placer::move_to_lasting(Value* value) {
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

// Over the budget, loans keep to a share of it, since what is lent can neither make way nor leave for the host.
void Placer::lend(Value* value, std::function<void()> join) {
  loans_.push_back({value, std::move(join)});
  residency_.anchor(value);
  size_t bytes = 0;
  for (const Loan& loan : loans_) bytes += loan.value->bytes;
  while (residency_.is_over_budget && loans_.size() > 1 && bytes > residency_.transit_bytes()) {
    bytes -= loans_[0].value->bytes;
    end_loan(loans_[0].value);
  }
}

void Placer::end_loan(const Value* value) {
  const auto found = std::ranges::find(loans_, value, &Loan::value);
  if (found == loans_.end()) return;
  const Loan loan = std::move(*found);
  loans_.erase(found);
  const absl::Cleanup let_go = [&] { residency_.unanchor(loan.value); };
  loan.join();
}

bool Placer::end_loans() {
  const bool had_any = !loans_.empty();
  while (!loans_.empty()) end_loan(loans_[0].value);
  return had_any;
}

// Enough bytes are free, but anchors keep them apart.
void Placer::force_hole(size_t bytes, const Value& purpose) {
  if (end_loans()) open_hole(arena_, bytes, *this);
  if (has_hole(bytes) || empty_any_stretch(bytes)) return;
  if (residency_.host.has_budget()) {
    // Values in use can only leave a stretch by a move, for which they need a hole in another.
    evictor_.offload_all();
    compact(arena_, *this);
    if (empty_any_stretch(bytes)) return;
  }
  shortages_.fail_request(bytes, purpose);
}

bool Placer::empty_any_stretch(size_t bytes) {
  std::vector<std::pair<size_t, size_t>> ranges;
  for (const Stretch& stretch : arena_.stretches()) ranges.emplace_back(stretch.lowest->offset, stretch.end);
  for (const auto& [begin, end] : ranges) {
    if (end - begin < bytes || !empty_out(begin, end, bytes)) continue;
    compact_within(arena_, begin, end, *this);
    return true;
  }
  return false;
}

// Frees `bytes` within the stretch [begin, end): by moves to other holes as far as they go, and then by the Evictor.
bool Placer::empty_out(size_t begin, size_t end, size_t bytes) {
  std::vector<Value*> inside;
  size_t free = end - begin;
  for (const Block* block = arena_.lowest(); block != nullptr && block->offset < end; block = block->above) {
    if (block->is_hole() || block->offset < begin) continue;
    inside.push_back(tenant(block));
    free -= block->bytes;
  }
  // The holes go first to those that have no other way out.
  std::ranges::stable_sort(inside, [](const Value* a, const Value* b) {
    return std::pair(a->is_evictable(), b->bytes) < std::pair(b->is_evictable(), a->bytes);
  });
  for (Value* value : inside) {
    Block* hole = free < bytes ? arena_.best_hole_outside(value->bytes, begin, end) : nullptr;
    if (hole == nullptr) continue;
    move(value->block, hole, hole->offset);
    free += value->bytes;
  }
  return free >= bytes || evictor_.try_to_free({bytes - free, begin, end});
}

void Placer::resize(size_t capacity) {
  capacity = align_down(capacity);
  residency_.guard.begin_op(residency_.now_ns);
  size_t limit = capacity;
  for (const Value* leaving : anchored_above(capacity)) limit += leaving->bytes;
  if (const size_t used = arena_.used_bytes(); used > limit) {
    const bool may_fit = residency_.unevictable_bytes() <= limit + residency_.host.room();
    if (!may_fit || !evictor_.try_to_free({used - limit})) shortages_.fail_capacity(capacity);
  }
  residency_.settle_all();
  if (capacity != arena_.capacity()) {
    compact(arena_, *this);
    if (arena_.has_anchors()) fit_below(capacity);
    arena_.resize(capacity);
  }
  residency_.counters.peak_bytes = arena_.used_bytes();
}

std::vector<Value*> Placer::anchored_above(size_t capacity) const {
  std::vector<Value*> values;
  for (const Block* block = arena_.highest(); block != nullptr && block->offset >= capacity; block = block->below) {
    if (block->anchors > 0) values.push_back(tenant(block));
  }
  return values;
}

// Sliding down is not enough when the holes lie below an anchor.
void Placer::fit_below(size_t capacity) {
  if (!move_below(capacity)) {
    for (Value* value : residency_.candidates.all()) residency_.evict(value);
    compact(arena_, *this);
  }
  if (!move_below(capacity)) {
    evictor_.offload_all();
    compact(arena_, *this);
    if (!move_below(capacity)) shortages_.fail_capacity(capacity);
  }
  for (Value* leaving : anchored_above(capacity)) residency_.abandon_block(leaving);
}

bool Placer::move_below(size_t capacity) {
  std::vector<Value*> too_high;
  for (const Block* block = arena_.highest(); block != nullptr && block->end() > capacity; block = block->below) {
    if (!block->is_hole() && block->anchors == 0) too_high.push_back(tenant(block));
  }
  std::ranges::stable_sort(too_high, std::greater(), &Value::bytes);
  for (Value* value : too_high) {
    Block* hole = arena_.lowest();
    while (hole != nullptr && !(hole->is_hole() && hole->bytes >= value->bytes)) hole = hole->above;
    if (hole == nullptr || hole->offset + value->bytes > capacity) return false;
    move(value->block, hole, hole->offset);
  }
  return true;
}

}  // namespace remat::internal
