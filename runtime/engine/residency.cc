#include <remat/runtime/engine/residency.h>

#include <algorithm>
#include <utility>

namespace remat::internal {

Residency::Residency(Lineage& lineage, const Observers& observers, Memory& memory, size_t capacity)
    : arena(capacity),
      guard(lineage),
      claims(lineage.values()),
      candidates(lineage, arena, guard, claims),
      host(lineage, observers, counters, now_ns),
      pending(lineage),
      order(lineage, arena, host, claims, pending, now_ns),
      observers_(observers),
      memory_(memory) {}

void Residency::note_change(Value* value) {
  if (value->on_host) host.note_change(*value);
  order.note_change(value);
}

void Residency::occupy(Value* value, Block* block) {
  try {
    memory_.commit(block->offset, value->bytes);
  } catch (...) {
    arena.release(block);
    throw;
  }
  value->block = block;
  counters.peak_bytes = std::max(counters.peak_bytes, arena.used_bytes());
  observers_.tell<&Observer::on_place>(*value);
}

void Residency::mark_filled(Value* value) {
  touch(value);
  value->was_computed = true;
  if (std::exchange(value->resident, true)) return;
  if (value->is_evictable()) candidates.add(value);
  note_change(value);
}

void Residency::start_fetch(Value* value) {
  try {
    host.fetch(value);
  } catch (...) {
    drop(value);
    throw;
  }
  mark_filled(value);
}

void Residency::drop(Value* value) {
  if (value->block == nullptr) return;
  const size_t offset = value->block->offset;
  abandon_block(value);
  memory_.discard(offset, value->bytes);
}

void Residency::abandon_block(Value* value) {
  host.settle(*value);
  observers_.tell<&Observer::on_drop>(*value);
  if (std::exchange(value->resident, false) && value->is_evictable()) candidates.remove(value);
  note_change(value);
  arena.release(std::exchange(value->block, nullptr));
}

void Residency::evict(Value* value) {
  if (value->block != nullptr && value->block->anchors > 0) return;
  if (value->live) {
    ++counters.evictions;
    counters.evicted_bytes += value->bytes;
    observers_.tell<&Observer::on_evict>(*value);
  }
  drop(value);
}

void Residency::offload(Value* value) {
  if (!value->on_host) host.send(value);
  drop(value);
}

void Residency::hand_over(Value* from, Value* to) {
  host.settle(*from);
  candidates.remove(from);
  from->resident = false;
  to->block = std::exchange(from->block, nullptr);
  to->block->owner = to;
  observers_.tell<&Observer::on_hand_over>(*from, *to);
}

void Residency::move(Block* block, Block* hole, size_t offset) {
  Value* value = tenant(block);
  const size_t from = block->offset;
  const size_t bytes = block->bytes;
  memory_.commit(offset, bytes);
  if (value->resident) {
    host.settle(*value);
    memory_.copy(offset, from, bytes);
    ++counters.moves;
    counters.moved_bytes += bytes;
    counters.move_ns += memory_.copy_ns(bytes);
    counters.overhead_ns += move_cost_ns(bytes);
    host.note_move(move_cost_ns(bytes));
  }
  const size_t vacated = std::min(bytes, offset < from ? from - offset : offset - from);
  memory_.discard(offset < from ? from + bytes - vacated : from, vacated);
  if (hole == nullptr) {
    value->block = arena.carve(arena.release(block), offset, bytes, value);
  } else {
    value->block = arena.carve(hole, offset, bytes, value);
    arena.release(block);
  }
  observers_.tell<&Observer::on_move>(*value);
}

void Residency::note_lineage(Value* value) {
  candidates.add(value);
  note_change(value);
}

void Residency::end_lineage(Value* value) {
  candidates.remove(value);
  value->has_lineage = false;
  value->depth = 0;
  note_change(value);
}

void Residency::forget(Value* value) {
  drop(value);
  if (value->on_host) host.forget(value);
  order.forget(*value);
}

void Residency::settle_all() {
  for (const Value* value : host.values()) host.settle(*value);
}

void Residency::anchor(Value* value) {
  if (value->block == nullptr) return;
  arena.anchor(value->block);
  ++claims[*value].pins;
}

void Residency::unanchor(Value* value) {
  if (value->block == nullptr) return;
  arena.unanchor(value->block);
  --claims[*value].pins;
}

size_t Residency::unevictable_bytes() const {
  size_t bytes = 0;
  for (const Block* block = arena.lowest(); block != nullptr; block = block->above) {
    const Value* value = tenant(block);
    if (value != nullptr && (!value->is_evictable() || claims[*value].pins > 0)) bytes += block->bytes;
  }
  return bytes;
}

std::vector<const Value*> Residency::placed_values() const {
  std::vector<const Value*> values;
  for (const Block* block = arena.lowest(); block != nullptr; block = block->above) {
    if (!block->is_hole()) values.push_back(tenant(block));
  }
  return values;
}

}  // namespace remat::internal
