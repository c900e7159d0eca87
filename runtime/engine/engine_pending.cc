// Puts writes off, shares them between the device and the host's processor, and finishes them; see pending_writes.h.
#include <remat/runtime/engine/engine.h>

#include <remat/base/error.h>

#include <absl/cleanup/cleanup.h>

#include <algorithm>

namespace remat::internal {
namespace {

// A program that writes again and again, and never reads, must not pile its writes up.
constexpr uint32_t kMostWritesToAValue = 8;

size_t bytes_of(std::span<Value* const> values, bool resident) {
  size_t bytes = 0;
  for (const Value* value : values) bytes += value->resident == resident ? value->bytes : 0;
  return bytes;
}

size_t bytes_of(const PendingWrite& write, bool resident) {
  return bytes_of(write.inputs, resident) + bytes_of(write.state, resident);
}

// What it writes and the program still holds, which must some time go back to the host.
size_t lasting_bytes(const PendingWrite& write) {
  size_t bytes = 0;
  for (const Value* value : write.state) bytes += value->is_held() ? value->bytes : 0;
  return bytes;
}

}  // namespace

size_t Engine::spare_bytes_in_both() const {
  const size_t both = arena().capacity() + host().budget();
  return both - std::min(both, held_bytes() + host().sole_bytes() - host().live_sole_bytes());
}

// Whenever a part is short of room, all but a part's bytes of the arena are in use. So the host holds no more than what
// is left of all values, and must then take one more.
size_t Engine::prepare_parts(std::span<Value* const> read, std::span<Value* const> written, size_t largest_item) {
  if (!is_streaming()) return SIZE_MAX;
  detach_operands(read, written);
  const size_t each = std::max(part_bytes(), largest_item);
  size_t largest = 0;
  for (const Value* value : placed_values()) largest = std::max(largest, value->bytes);
  for (const Value* value : host().values()) largest = std::max(largest, value->bytes);
  write_margin_ = std::max(has_pending_writes() ? write_margin_ : 0, each + largest);
  keep_room_for_writes(0);
  return each <= arena().capacity() && each + largest <= spare_bytes_in_both() ? part_bytes() : SIZE_MAX;
}

// That promise must still hold when they run, so they do before the program takes more.
void Engine::keep_room_for_writes(size_t bytes) {
  if (has_pending_writes() && bytes + write_margin_ > spare_bytes_in_both()) try_to_finish_writes();
}

bool Engine::should_wait(const Call& call) const {
  const auto may_wait = [&](const Value* value) {
    return !value->has_lineage && !value->is_external() && claim(*value).pins == 0 &&
           residency_.pending.uses(*value).writes < kMostWritesToAValue;
  };
  return is_streaming() && std::ranges::all_of(call.inputs, may_wait) && std::ranges::all_of(call.state, may_wait);
}

// The history has the uses where the program asked for them, which is the same in each step wherever they then run.
void Engine::put_off(Call& call) {
  for (const std::span<Value* const> operands : {call.inputs, call.state}) {
    for (Value* value : operands) residency_.order.note_use(value, UseOrder::Use::kLasting);
  }
  residency_.pending.add({add_recipe_for(call, {}),
                          {call.inputs.begin(), call.inputs.end()},
                          {call.state.begin(), call.state.end()},
                          call.may_run_on_host});
  residency_.order.note_pending_write();
  has_unshared_writes_ = true;
}

void Engine::finish_writes_before(std::span<Value* const> read, std::span<Value* const> written) {
  if (!has_pending_writes()) return;
  const std::vector<PendingWrites::Entry> due = residency_.pending.before(read, written);
  if (!due.empty()) share_writes_with_host();
  for (const PendingWrites::Entry entry : due) finish_write(entry);
}

void Engine::finish_all_writes() {
  share_writes_with_host();
  for (std::list<PendingWrite>& all = residency_.pending.all(); !all.empty();) finish_write(all.begin());
}

// Returns whether any has run, which frees the gradients that only it held.
bool Engine::try_to_finish_writes() {
  const size_t count = residency_.pending.all().size();
  try {
    finish_all_writes();
  } catch (const OutOfMemory&) {
    if (failure_was_planted()) throw;
  }
  return residency_.pending.all().size() < count;
}

// A write that finds no room stays pending. One whose task throws has written what it has, as if it had run at once.
void Engine::finish_write(PendingWrites::Entry entry) {
  if (entry->recipe == nullptr) return remove_write(entry);
  const absl::Cleanup end = [this, entry, runs_before = runner_.runs_begun()] {
    Lineage::set_inputs(entry->recipe, {});
    if (runner_.runs_begun() != runs_before) remove_write(entry);
  };
  Lineage::set_inputs(entry->recipe, entry->inputs);
  ++residency_.counters.late_writes;
  runner_.run_first(entry->recipe, entry->state, {});
}

void Engine::remove_write(PendingWrites::Entry entry) {
  PendingWrite done = residency_.pending.take(entry);
  if (done.recipe != nullptr) collect(done.recipe);
  std::vector<Value*> released;
  for (const std::vector<Value*>* operands : {&done.inputs, &done.state}) {
    for (Value* value : *operands) {
      residency_.order.note_change(value);
      if (!residency_.pending.uses(*value).any() && std::exchange(value->awaits_release, false))
        released.push_back(value);
    }
  }
  for (Value* value : released) forget(value);
}

// The program has let the whole model go, so nobody would ever finish them.
void Engine::cancel_writes_if_unseen() {
  std::list<PendingWrite>& all = residency_.pending.all();
  const auto is_seen = [](const PendingWrite& write) { return std::ranges::any_of(write.state, &Value::is_held); };
  if (std::ranges::any_of(all, is_seen)) return;
  while (!all.empty()) remove_write(all.begin());
}

// The device takes the writes that are due first, and the host those that are due last. The split is where both would
// end at the same time, so a slow host takes few and delays nothing.
void Engine::share_writes_with_host() {
  if (!std::exchange(has_unshared_writes_, false)) return;
  std::vector<std::pair<UseHistory::Place, PendingWrite*>> shared;
  size_t fetched = 0;
  size_t sent = 0;
  for (PendingWrite& write : residency_.pending.all()) {
    if (write.recipe == nullptr) continue;
    fetched += bytes_of(write, false);
    sent += lasting_bytes(write);
    const bool saves_copies = bytes_of(write, false) > bytes_of(write, true);
    if (write.may_run_on_host && saves_copies && residency_.pending.is_independent(write))
      shared.emplace_back(residency_.order.due_of(write), &write);
  }
  std::ranges::stable_sort(shared, {}, [](const auto& each) { return each.first; });
  double host_ns = host().backlog_ns(Lane::kOnHost);
  size_t first = shared.size();
  for (; first > 0; --first) {
    const PendingWrite& write = *shared[first - 1].second;
    host_ns += host().time_ns(Lane::kOnHost, bytes_of(write, false) + bytes_of(write, true));
    const double link_ns = std::max(host().time_ns(Lane::kToDevice, fetched), host().time_ns(Lane::kToHost, sent));
    if (host_ns > link_ns) break;
    fetched -= bytes_of(write, false);
    for (const Value* value : write.state) {  // a weight is fetched wherever it is updated
      if (value->is_held() && residency_.order.history().is_used_in_between(*value)) fetched += value->bytes;
    }
    sent = sent - lasting_bytes(write) + bytes_of(write, true);
  }
  for (const auto& [due, write] : std::span(shared).subspan(first)) try_to_run_on_host(*write);
  residency_.order.note_pending_write();
}

bool Engine::try_to_run_on_host(PendingWrite& write) {
  HostTier& host = residency_.host;
  const auto is_pinned = [&](const Value* value) { return claim(*value).pins > 0; };
  if (std::ranges::any_of(write.state, is_pinned) || std::ranges::any_of(write.inputs, is_pinned)) return false;
  // With this much free, no send drops the spare copy of another operand.
  if (host.used_bytes() + bytes_of(write, true) > host.budget()) return false;
  for (Value* value : write.state) {
    if (value->resident) residency_.offload(value);
  }
  for (Value* value : write.inputs) {
    if (!value->on_host) host.send(value);
  }
  if (!std::ranges::all_of(write.inputs, &Value::on_host)) return false;  // one gave way to open a hole
  host.run(write.recipe->task, write.inputs, write.state);
  for (const std::vector<Value*>* operands : {&write.inputs, &write.state}) {
    for (const Value* value : *operands) residency_.order.note_work_on_host(*value);
  }
  collect(std::exchange(write.recipe, nullptr));
  return true;
}

}  // namespace remat::internal
