// Puts writes off, and finishes them; see pending_writes.h.
#include <remat/runtime/engine/engine.h>

#include <remat/base/error.h>
#include <remat/runtime/engine/host_share.h>

#include <absl/cleanup/cleanup.h>

#include <algorithm>

namespace remat::internal {
namespace {

// A program that writes again and again, and never reads, must not pile its writes up.
constexpr uint32_t kMostWritesToAValue = 8;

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
  if (due.empty()) return;
  share_writes_with_host();
  for (const PendingWrites::Entry entry : due) finish_write(entry);
  cancel_writes_if_unseen();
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
  for (const std::span<Value* const> operands : done.operands()) {
    for (Value* value : operands) {
      residency_.order.note_change(value);
      if (!residency_.pending.uses(*value).any() && std::exchange(value->awaits_release, false))
        released.push_back(value);
    }
  }
  for (Value* value : released) forget(value);
}

// The program has let go of all that they write, so nobody would ever finish them.
void Engine::cancel_writes_if_unseen() {
  std::list<PendingWrite>& all = residency_.pending.all();
  const auto is_seen = [](const PendingWrite& write) { return std::ranges::any_of(write.state, &Value::is_held); };
  if (std::ranges::any_of(all, is_seen)) return;
  while (!all.empty()) remove_write(all.begin());
}

void Engine::share_writes_with_host() {
  if (!std::exchange(has_unshared_writes_, false)) return;
  for (const PendingWrites::Entry last : choose_host_share(residency_)) {
    for (const PendingWrites::Entry entry : residency_.pending.up_to(last)) {
      if (entry->recipe == nullptr) continue;
      if (!try_to_run_on_host(residency_, *entry)) break;
      collect(std::exchange(entry->recipe, nullptr));
    }
  }
  residency_.order.note_pending_write();
}

}  // namespace remat::internal
