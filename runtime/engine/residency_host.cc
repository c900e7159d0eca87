// What changes when the host has a budget: values without lineage can leave too, and copies start ahead of need.
//
// Every way out has one kind of price, in nanoseconds for each byte and for each nanosecond that it stays free. For a
// recomputation that is the usual score. For the host it is the wait for the value to leave and the time to bring it
// back, over the time until the itinerary expects it.
#include <remat/runtime/engine/residency.h>

#include <remat/allocator/score.h>
#include <remat/base/bytes.h>
#include <remat/base/check.h>

#include <absl/cleanup/cleanup.h>

#include <algorithm>

namespace remat::internal {
namespace {

// A fetch that is foreseen runs beside the kernels, and mostly costs no time.
constexpr double kForeseenWeight = 0.1;
// The share of the arena that holds values fetched ahead. As much again is sent ahead, to leave without a wait.
constexpr size_t kWindowsInArena = 8;
constexpr size_t kMostUsesAhead = 512;

}  // namespace

size_t Residency::window_bytes() const { return arena_.capacity() / kWindowsInArena; }

void Residency::resize_host(Link& link, size_t capacity) {
  capacity = align_down(capacity);
  settle_all();
  failure_was_planted_ = false;
  if (host_.sole_bytes() > capacity && host_.sole_bytes() - capacity <= candidates_.room()) {
    for (Value* value : host_.values()) {
      if (host_.sole_bytes() <= capacity) break;
      if (value->resident || value->has_lineage) continue;
      patience_.begin_op(now_ns_);
      if (value->bytes > arena_.free_bytes() && !evict_at_least(value->bytes - arena_.free_bytes())) continue;
      fetch(value);
    }
    settle_all();
  }
  if (host_.sole_bytes() > capacity) {
    throw_out_of_memory(concat("the ", format_bytes(host_.sole_bytes()), " on the host fit neither a host budget of ",
                               format_bytes(capacity), " nor"),
                        host_.sole_bytes(), arena_.capacity());
  }
  host_.resize(link, capacity);
}

bool Residency::stop_using_host_if_empty() {
  const std::vector<Value*> values = host_.values();
  const auto waits_there = [](const Value* value) { return !value->resident && (value->live || !value->has_lineage); };
  if (std::any_of(values.begin(), values.end(), waits_there)) return false;
  for (Value* value : values) host_.forget(value);
  return std::exchange(uses_host_, false);
}

void Residency::settle_all() {
  for (const Value* value : host_.values()) host_.settle(*value);
}

void Residency::fetch(Value* value) {
  place(value, value->has_lineage ? PlacementHint::kAnywhere : PlacementHint::kWithLasting);
  // Making room may have cost it its spare copy.
  value->on_host ? start_fetch(value) : drop(value);
}

bool Residency::try_to_fetch(Value* value, size_t hint) {
  if (arena_.free_bytes() < value->bytes) return false;
  // Anchors may keep the free bytes apart, and that must not fail an op which does not need them.
  open_hole_between_copies(value->bytes);
  if (arena_.best_hole_outside(value->bytes, 0, 0) == nullptr) return false;
  place_in_room(value, hint);
  start_fetch(value);
  return true;
}

void Residency::start_fetch(Value* value) {
  try {
    host_.fetch(value);
  } catch (...) {
    drop(value);
    throw;
  }
  mark_filled(value);
}

void Residency::offload(Value* value) {
  if (!value->on_host) host_.send(value);
  drop(value);
  has_sending_to_do_ = true;
}

void Residency::offload_all() {
  for (const Spill& spill : spills()) {
    if (host_.can_take(*spill.value)) offload(spill.value);
  }
}

bool Residency::try_to_run_on_host(const Call& call) {
  if (!host_.try_to_run(call)) return false;
  for (const std::span<Value* const> operands : {call.inputs, call.state}) {
    for (Value* value : operands) note_use(value);
  }
  return true;
}

void Residency::note_use(Value* value) {
  if (uses_host_ && !value->has_lineage && !value->is_outsider()) itinerary_.note_use(value, now_ns_, host_.has_lead());
}

void Residency::prepare_write(Value* value) {
  host_.forget(value);
  has_sending_to_do_ = true;
}

void Residency::on_destroy(Value* value) {
  drop(value);
  host_.forget(value);
  itinerary_.forget(*value);
}

Residency::Spill Residency::price_of_spilling(Value* value) const {
  const Claim& claim = claims_[*value];
  const std::optional<Itinerary::NextUse> next = itinerary_.next_use(*value);
  // The uses within one op have no time between them.
  const double free_ns = 1 + (next ? next->in_ns + static_cast<double>(next->ahead) : now_ns_ - claim.last_use_ns);
  const double return_ns = host_.return_ns(value->bytes) * (next ? kForeseenWeight : 1);
  return {.urgency = claim.urgency,
          .is_due = next && next->ahead < uses_due_,
          .score = dtr_score(host_.leaving_ns(*value) + return_ns, value->bytes, free_ns),
          .free_ns = free_ns,
          .value = value};
}

std::vector<Residency::Spill> Residency::spills() const {
  std::vector<Spill> all;
  for (const Block* block = arena_.lowest(); block != nullptr; block = block->above) {
    Value* value = tenant(block);
    if (value != nullptr && value->resident && !value->has_lineage && claims_[*value].pins == 0)
      all.push_back(price_of_spilling(value));
  }
  return all;
}

// A rebuild that loses what it waits for starts again from further back, and may never end. By way of the host, it runs
// each op once.
bool Residency::is_kept_for_a_rebuild(const Value& value) const {
  return uses_host_ && claims_[value].urgency > 0 && host_.can_take(value);
}

// Before the host is in use, it takes only what would cost far more to rebuild, such as a prompt's keys and values. A
// step that repeats soon gets a plan, which hides its copies.
bool Residency::is_worth_sending(Value* value) {
  constexpr double kLeastGain = 4;
  if (!host_.is_on() || on_plan_ || !value->live || !host_.can_take(*value)) return false;
  const double worth_ns = kLeastGain * (host_.leaving_ns(*value) + host_.return_ns(value->bytes));
  return lineage_.neighbourhood_cost(*value, arena_.capacity(), worth_ns) >= worth_ns;
}

// The cheaper of the two ways out for a value with lineage.
Residency::Spill Residency::price_of_evicting(Value* value) {
  const Claim& claim = claims_[*value];
  const double trip_ns = host_.can_take(*value) ? host_.leaving_ns(*value) + host_.return_ns(value->bytes) : kInfinity;
  const double rebuild_ns = lineage_.neighbourhood_cost(*value, arena_.capacity(), trip_ns);
  const bool goes_to_host = value->on_host || is_kept_for_a_rebuild(*value) || (value->live && trip_ns <= rebuild_ns);
  const double staleness_ns = now_ns_ - claim.last_use_ns + 1;
  const double cost_ns = std::min(trip_ns, rebuild_ns) * (value->live ? 1 : kReleasedWeight);
  return {claim.urgency, false, dtr_score(cost_ns, value->bytes, staleness_ns), staleness_ns, value, goes_to_host};
}

// For a fetch ahead of need, it leaves alone whatever is wanted or due.
bool Residency::free_with_host(size_t bytes, bool is_ahead) {
  const auto is_dearer = [&](const Spill& a, const Spill& b) { return a.rank() > b.rank(); };
  std::vector<Spill> heap = spills();
  std::make_heap(heap.begin(), heap.end(), is_dearer);
  const auto pop = [&] {
    std::pop_heap(heap.begin(), heap.end(), is_dearer);
    heap.pop_back();
  };
  while (arena_.free_bytes() < bytes) {
    while (!heap.empty() && !host_.can_take(*heap[0].value)) pop();
    Spill best = heap.empty() ? Spill{} : heap[0];
    // On a plan, what has lineage is resident for a reason.
    const bool spares_lineage = on_plan_ && (is_ahead || (best.value != nullptr && best.urgency == 0));
    Value* victim = spares_lineage ? nullptr : candidates_.choose(now_ns_, bytes - arena_.free_bytes(), room());
    if (victim != nullptr) {
      patience_.count_victim();
      const Spill eviction = price_of_evicting(victim);
      if (best.value == nullptr || eviction.rank() < best.rank()) best = eviction;
    }
    if (best.value == nullptr) return !is_ahead && offload_the_irreplaceable(bytes);
    if (is_ahead && (best.urgency > 0 || best.is_due)) return false;
    if (best.value != victim) pop();
    best.goes_to_host ? offload(best.value) : evict(best.value);
  }
  return true;
}

bool Residency::offload_the_irreplaceable(size_t bytes) {
  for (Value* value : evictable_values()) {
    if (arena_.free_bytes() < bytes && claims_[*value].pins == 0 && host_.can_take(*value)) offload(value);
  }
  return arena_.free_bytes() >= bytes;
}

// Frees `bytes` at the least price, or else all that it can and returns false.
bool Residency::offload_some_of(std::span<Value* const> values, size_t bytes) {
  std::vector<Spill> all;
  for (Value* value : values) {
    if (uses_host_ && value->resident && claims_[*value].pins == 0) all.push_back(price_of_spilling(value));
  }
  std::stable_sort(all.begin(), all.end(), [](const Spill& a, const Spill& b) { return a.rank() < b.rank(); });
  size_t freed = 0;
  for (const Spill& spill : all) {
    if (freed >= bytes || !host_.can_take(*spill.value)) continue;
    freed += spill.value->bytes;
    offload(spill.value);
  }
  return freed >= bytes;
}

// Moving a block would make the device wait for its copy, so the hole is first sought around those.
void Residency::open_hole_between_copies(size_t bytes) {
  if (arena_.best_hole_outside(bytes, 0, 0) != nullptr) return;
  std::vector<Block*> busy;
  for (Block* block = arena_.lowest(); block != nullptr; block = block->above) {
    if (!block->is_hole() && host_.is_under_way(*tenant(block))) arena_.anchor(busy.emplace_back(block));
  }
  const absl::Cleanup let_go = [&] {
    for (Block* block : busy) arena_.unanchor(block);
  };
  open_hole(arena_, bytes, *this);
}

void Residency::look_ahead() {
  if (host_.sole_bytes() == 0) return;
  fetch_ahead();
  if (std::exchange(has_sending_to_do_, false)) send_ahead();
}

void Residency::fetch_ahead() {
  size_t due_bytes = 0;
  uses_due_ = 0;
  while (uses_due_ < std::min(itinerary_.foreseen(), kMostUsesAhead) && due_bytes < window_bytes()) {
    const size_t ahead = uses_due_++;
    Value* value = itinerary_.value_at(ahead);
    if (value == nullptr || claims_[*value].pins > 0) continue;
    if (const auto next = itinerary_.next_use(*value); next && next->ahead < ahead) continue;
    due_bytes += value->bytes;
    if (value->block != nullptr || itinerary_.may_be_on_host(ahead)) continue;
    if (due_bytes > room() / 2) return;
    // What a plan has yet to fill is not free.
    const size_t wanted = value->bytes + plan_bytes_ - std::min(plan_bytes_, candidates_.bytes());
    if (arena_.free_bytes() < wanted && !free_with_host(wanted, true)) return;
    if (!try_to_fetch(value, PlacementHint::kWithLasting)) return;
  }
}

// Those that are needed last will be the next to leave. Spare copies do not give way to these.
void Residency::send_ahead() {
  std::vector<Spill> heap = spills();
  const auto is_needed_sooner = [](const Spill& a, const Spill& b) { return a.free_ns < b.free_ns; };
  std::make_heap(heap.begin(), heap.end(), is_needed_sooner);
  for (size_t bytes = 0; bytes < window_bytes() && !heap.empty(); heap.pop_back()) {
    std::pop_heap(heap.begin(), heap.end(), is_needed_sooner);
    const Spill& spill = heap.back();
    if (spill.is_due || spill.urgency > 0) continue;
    bytes += spill.value->bytes;
    if (!spill.value->on_host && host_.used_bytes() + spill.value->bytes <= host_.capacity()) host_.send(spill.value);
  }
}

}  // namespace remat::internal
