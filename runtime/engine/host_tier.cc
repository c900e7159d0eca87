#include <remat/runtime/engine/host_tier.h>

#include <remat/allocator/score.h>

#include <algorithm>
#include <utility>

namespace remat::internal {

void HostTier::resize(Link& link, size_t capacity) {
  link_ = &link;
  if (capacity < arena_.capacity()) {
    drop_spares(arena_.capacity() - capacity);
    compact(arena_, *this);
  }
  link.set_capacity(capacity);
  arena_.resize(capacity);
  counters_.host_peak_bytes = used_bytes();
}

std::vector<Value*> HostTier::values() const {
  std::vector<Value*> all;
  for (const Block* block = arena_.lowest(); block != nullptr; block = block->above) {
    if (!block->is_hole()) all.push_back(static_cast<Value*>(block->owner));
  }
  return all;
}

// Losing the copy of a resident value costs at most another send, so those go first.
void HostTier::drop_spares(size_t wanted_bytes) {
  for (const bool resident : {true, false}) {
    if (arena_.free_bytes() >= wanted_bytes) return;
    for (Value* value : values()) {
      if (arena_.free_bytes() < wanted_bytes && value->resident == resident && !stays_[*value].is_sole) forget(value);
    }
  }
}

void HostTier::send(Value* value) {
  drop_spares(value->bytes);
  // From the bottom up, so that the link takes no more of the system's memory than it must.
  const auto allocate = [&] { return arena_.allocate(value->bytes, Lifetime::kTransient, value); };
  Block* block = allocate();
  if (block == nullptr) {
    open_hole(arena_, value->bytes, *this);
    block = allocate();
  }
  stays_[*value].block = block;
  try {
    start(Direction::kToHost, value);
  } catch (...) {
    arena_.release(std::exchange(stays_[*value].block, nullptr));
    throw;
  }
  value->on_host = true;
  ++counters_.offloads;
  counters_.offloaded_bytes += value->bytes;
  counters_.host_peak_bytes = std::max(counters_.host_peak_bytes, used_bytes());
}

void HostTier::fetch(Value* value) {
  start(Direction::kToDevice, value);
  counters_.reloaded_bytes += value->bytes;
}

double HostTier::next_start_ns(Direction direction) const {
  return std::max(now_ns(), busy_until_ns_.at(static_cast<size_t>(direction)));
}

void HostTier::start(Direction direction, Value* value) {
  Stay& stay = stays_[*value];
  const Link::Ticket ticket = link_->start(direction, value->block->offset, stay.block->offset, value->bytes);
  const double begins_ns = next_start_ns(direction);
  const double ends_ns = begins_ns + link_->copy_ns(direction, value->bytes);
  busy_until_ns_.at(static_cast<size_t>(direction)) = ends_ns;
  stay.under_way = {direction, ticket, ends_ns};
  stay.latest_copies.at(static_cast<size_t>(direction)) = ticket;
  observers_.tell<&Observer::on_copy>(*value, direction, begins_ns - now_ns(), ends_ns - now_ns());
}

void HostTier::join(const Value& value) noexcept {
  Stay& stay = stays_[value];
  if (!stay.under_way) return;
  link_->join(stay.under_way->direction, stay.under_way->ticket);
  const double wait_ns = std::max(stay.under_way->ends_ns - now_ns(), 0.0);
  other_ns_ += wait_ns;
  if (lead_ns_) *lead_ns_ += wait_ns;
  counters_.stall_ns += wait_ns;
  counters_.overhead_ns += wait_ns;
  stay.under_way.reset();
  observers_.tell<&Observer::on_wait>(value, wait_ns);
}

void HostTier::settle_for_reading(const Value& value) noexcept {
  if (!value.on_host) return;
  const std::optional<Copy>& copy = stays_[value].under_way;
  if (copy && copy->direction == Direction::kToDevice) join(value);
}

void HostTier::read(const Value& value, absl::FunctionRef<void(const std::byte*)> read) {
  join(value);
  const Stay& stay = stays_[value];
  link_->work_on_host(stay.latest_copies, value.bytes, [&](std::byte* host) { read(host + stay.block->offset); });
}

void HostTier::forget(Value* value) noexcept {
  if (!value->on_host) return;
  Stay& stay = stays_[*value];
  join(*value);
  arena_.release(stay.block);
  sole_bytes_ -= stay.is_sole ? value->bytes : 0;
  stay = {};
  value->on_host = false;
  observers_.tell<&Observer::on_leave_host>(*value);
}

void HostTier::note_residence(const Value& value) {
  if (!value.on_host) return;
  bool& is_sole = stays_[value].is_sole;
  sole_bytes_ -= is_sole ? value.bytes : 0;
  is_sole = !value.resident && !value.has_lineage;
  sole_bytes_ += is_sole ? value.bytes : 0;
}

bool HostTier::try_to_run(const Call& call) {
  if (!has_lead()) return false;
  std::vector<size_t> offsets;
  Link::Tickets after{};
  size_t bytes = 0;
  for (const std::span<Value* const> operands : {call.inputs, call.state}) {
    for (const Value* value : operands) {
      if (value->resident || !value->on_host) return false;
      const Stay& stay = stays_[*value];
      offsets.push_back(stay.block->offset);
      for (size_t i = 0; i < after.size(); ++i) after[i] = std::max(after[i], stay.latest_copies[i]);
      bytes += value->bytes;
    }
  }
  const double lead_left_ns = lead_ns_.value_or(0) - link_->work_ns(bytes);
  if (lead_left_ns <= 0) return false;
  lead_ns_ = lead_left_ns;
  const std::span<const size_t> all(offsets);
  link_->work_on_host(after, bytes, [&](std::byte* host) {
    call.task->run(
        {.inputs = all.first(call.inputs.size()), .outputs = {}, .state = all.last(call.state.size()), .host = host});
  });
  for (const Value* value : call.state) counters_.updated_on_host_bytes += value->bytes;
  return true;
}

double HostTier::leaving_ns(const Value& value) const {
  if (!value.on_host)
    return next_start_ns(Direction::kToHost) - now_ns() + link_->copy_ns(Direction::kToHost, value.bytes);
  const std::optional<Copy>& copy = stays_[value].under_way;
  return copy ? std::max(copy->ends_ns - now_ns(), 0.0) : 0;
}

// A move on the host stops both the link and the device, so a hole is opened by dropping clean values' copies if it
// can.
double HostTier::eviction_price(const Block& block, double /*ceiling*/) {
  return static_cast<const Value*>(block.owner)->resident ? 0 : kInfinity;
}

void HostTier::move(Block* block, Block* hole, size_t offset) {
  auto* value = static_cast<Value*>(block->owner);
  link_->move_on_host(offset, block->offset, block->bytes);
  Block* moved = arena_.carve(hole == nullptr ? arena_.release(block) : hole, offset, value->bytes, value);
  if (hole != nullptr) arena_.release(block);
  stays_[*value].block = moved;
}

}  // namespace remat::internal
