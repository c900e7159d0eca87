#include <remat/runtime/engine/engine.h>

#include <remat/base/error.h>

#include <absl/cleanup/cleanup.h>

#include <algorithm>

namespace remat::internal {

Engine::Engine(Memory& memory, size_t capacity)
    : memory_(memory),
      lineage_(observers_),
      residency_(lineage_, observers_, memory, capacity),
      runner_(lineage_, residency_, observers_, memory) {}

template <class Attempt>
auto Engine::retrying_without_debts(std::span<Value* const> operands, Attempt attempt) {
  const bool was_short = residency_.is_short();
  const uint64_t evictions = counters().evictions;
  for (bool has_freed_debts = false;;) {
    try {
      return attempt();
    } catch (const OutOfMemory&) {
      advisor_->abandon();
      // Freeing debts places values, so it too can meet a planted failure.
      const auto may_retry = [&] { return !residency_.failure_was_planted(); };
      if (may_retry() && residency_.end_loans()) continue;
      if (may_retry() && !std::exchange(has_freed_debts, true) && free_debts_after_failure(operands)) continue;
      if (may_retry() && start_using_host()) continue;
      residency_.patience().start_afresh();
      // A program that catches this and asks for less may still be one that fits a plain device.
      if (counters().evictions == evictions) residency_.set_short(was_short);
      throw;
    } catch (...) {
      advisor_->abandon();
      throw;
    }
  }
}

void Engine::place_new(Value* value, size_t hint) {
  live_bytes_ += value->bytes;
  residency_.patience().begin_op(residency_.now_ns());
  place_or_forget(value, hint);
}

void Engine::place_or_forget(Value* value, size_t hint) {
  try {
    residency_.place(value, hint);
  } catch (...) {
    forget(value);
    throw;
  }
  residency_.mark_filled(value);
}

Value* Engine::allocate(size_t bytes, const char* name) {
  return retrying_without_debts({}, [&] {
    make_way(block_bytes(bytes), arena().capacity());
    const PlacementHints hints = advisor_->before_allocation(bytes);
    Value* value = lineage_.add_value(bytes, name);
    place_new(value, hints.empty() ? PlacementHint::kWithLasting : hints[0]);
    observers_.tell<&Observer::on_allocate>(value);
    return value;
  });
}

Value* Engine::add_blank(size_t bytes, Call call) {
  Recipe* recipe = add_recipe_for(call);
  Value* value = lineage_.add_value(bytes, call.name);
  recipe->outputs.push_back({value, value->bytes, value->id});
  Lineage::adopt_outputs(recipe);
  live_bytes_ += value->bytes;
  return value;
}

Value* Engine::allocate_inside(size_t bytes, const char* name, size_t hint) {
  Value* value = lineage_.add_value(bytes, name);
  value->was_computed = runner_.is_recomputing();
  live_bytes_ += value->bytes;
  if (live_bytes_ - doubled_bytes_ > arena().capacity()) residency_.set_short(true);
  place_or_forget(value, hint);
  return value;
}

void Engine::release_inside(Value* value) {
  observers_.tell<&Observer::on_release>(*value);
  live_bytes_ -= value->bytes;
  value->live = false;
  lineage_.collect(value, [this](Value* dead) { on_destroy(dead); });
}

Values Engine::execute(Call call) {
  return retrying_without_debts(call.inputs, [&] { return try_execute(call); });
}

// Settles which values have lineage, and so whether a write makes a new version.
void Engine::prepare(Call& call) {
  trim_lineage();
  for (Value* input : call.inputs) {
    if (input->depth >= depth_limit_) lose_lineage(input);
  }
  const size_t bytes = added_bytes(call);
  if (!call.state.empty()) detach_from_recipes(call.state);
  make_way(bytes, arena().capacity());
  if (call.target == nullptr || call.output_bytes.empty()) return;

  if (!call.target->has_lineage || !call.replayable) {
    if (std::exchange(call.overwritten_input, -1) >= 0) call.inputs = call.inputs.first(call.inputs.size() - 1);
    call.output_bytes = {};
    call.state = {&call.target, 1};
    detach_from_recipes(call.state);
    make_way(bytes, arena().capacity());
  } else if (call.overwritten_input < 0 && !residency_.is_short()) {
    residency_.drop(call.target);  // the new version takes its room, as it would on a plain device
  }
}

Recipe* Engine::add_recipe_for(Call& call) {
  Recipe* recipe = lineage_.add_recipe(call.inputs);
  recipe->task = std::move(call.task);
  recipe->name = call.name;
  recipe->signature = call.signature;
  recipe->cost_ns = call.cost_ns;
  recipe->workspace_bytes = call.workspace_bytes;
  recipe->overwritten_input = call.overwritten_input;
  recipe->allocates = call.allocates;
  return recipe;
}

Values Engine::try_execute(Call& call) {
  prepare(call);
  residency_.host().begin_call(call);
  const PlacementHints hints = advisor_->before_call(call);
  if (call.may_run_on_host && residency_.try_to_run_on_host(call)) {
    observers_.tell<&Observer::on_call>(call, Values());
    return {};
  }

  Recipe* recipe = add_recipe_for(call);
  Values outputs;
  for (const size_t bytes : call.output_bytes) {
    Value* output = outputs.emplace_back(lineage_.add_value(bytes, call.name));
    recipe->outputs.push_back({output, output->bytes, output->id});
    live_bytes_ += output->bytes;
  }
  const bool keeps_recipe = call.replayable && !outputs.empty() && !call.allocates;
  if (keeps_recipe) Lineage::adopt_outputs(recipe);

  doubled_bytes_ = call.replaced_bytes + (call.overwritten_input >= 0 ? outputs[0]->bytes : 0);
  const absl::Cleanup ended = [&] { doubled_bytes_ = 0; };

  const auto on_destroy_value = [this](Value* value) { on_destroy(value); };
  try {
    runner_.run_first(recipe, call.state, hints);
  } catch (...) {
    call.task = std::move(recipe->task);
    if (!keeps_recipe) lineage_.collect(recipe, on_destroy_value);
    for (Value* output : outputs) forget(output);
    throw;
  }
  if (call.allocates) conclude(call, *recipe, outputs);
  if (!keeps_recipe) lineage_.collect(recipe, on_destroy_value);
  observers_.tell<&Observer::on_call>(call, outputs);
  return outputs;
}

// Only now is it known what the task made, so only now do its outputs get their lineage.
void Engine::conclude(Call& call, Recipe& recipe, Values& outputs) {
  const Values forecast = outputs;
  recipe.task->conclude(call, outputs);
  for (Value* value : forecast) {
    if (std::find(outputs.begin(), outputs.end(), value) == outputs.end()) forget(value);
  }
  recipe.workspace_bytes = call.workspace_bytes;
  recipe.cost_ns = call.cost_ns;
  recipe.outputs.clear();
  if (!call.replayable) return;
  for (Value* output : outputs) recipe.outputs.push_back({output, output->bytes, output->id});
  Lineage::adopt_outputs(&recipe);
  for (Value* output : outputs) residency_.offer(output);
}

void Engine::release(Value* value) {
  observers_.tell<&Observer::on_release>(*value);
  forget(value);
  advisor_->after_letting_go();
}

void Engine::forget(Value* value) {
  value->live = false;
  live_bytes_ -= value->bytes;
  // Any release may leave a debt with smaller dependents. That can wait for the next debt while memory is spare.
  needs_review_ = needs_review_ || residency_.is_short() || (value->is_debt() && value->readers != nullptr);
  if (value->readers == nullptr) {
    lineage_.collect(value, [this](Value* dead) { on_destroy(dead); });
  } else if (value->is_debt()) {
    debts_.add(value);
  } else if (!advisor_->controls(*value)) {
    residency_.drop(value);
  }
}

void Engine::on_destroy(Value* value) {
  observers_.tell<&Observer::on_destroy>(*value);
  if (value->is_debt() && debts_.count() > 0) debts_.remove(value);
  residency_.on_destroy(value);
}

void Engine::open_spare_hole(size_t bytes) {
  if (residency_.is_short() || live_bytes_ > arena().capacity()) return;
  bytes = align_down(std::min(bytes, arena().capacity() - live_bytes_));
  make_way(bytes, arena().capacity());
  if (bytes > 0 && arena().best_hole_outside(bytes, 0, 0) == nullptr) residency_.join_holes(bytes);
}

void Engine::materialize(std::span<Value* const> values) {
  retrying_without_debts(values, [&] {
    advisor_->before_read(values);
    runner_.materialize(values);
  });
  observers_.tell<&Observer::on_read>(values);
}

size_t Engine::locate(Value* value) {
  materialize({&value, 1});
  return value->block->offset;
}

size_t Engine::locate_for_writing(Value* value) {
  const size_t offset = locate(value);
  residency_.prepare_write(value);
  return offset;
}

void Engine::end_lineage(Value* value) {
  retrying_without_debts({&value, 1}, [&] { lose_lineage(value); });
}

void Engine::make_writable(std::span<Value* const> values) {
  retrying_without_debts(values, [&] { detach_from_recipes(values); });
}

void Engine::lose_lineage(Value* value) {
  if (value->has_lineage) runner_.materialize({&value, 1});
  observers_.tell<&Observer::on_end_lineage>(*value);
  if (!value->has_lineage) return;
  if (!residency_.uses_host()) residency_.host().forget(value);  // nothing watches for writes to it
  residency_.exempt(value);
  value->has_lineage = false;
  value->depth = 0;
  residency_.note_use(value);
  lineage_.collect(value->producer, [this](Value* dead) { on_destroy(dead); });
  advisor_->after_letting_go();
}

bool Engine::evict(Value* value) {
  if (!value->is_evictable()) return false;
  if (value->resident) residency_.evict(value);
  return true;
}

void Engine::evict_all() {
  start_using_host();
  if (residency_.uses_host()) residency_.offload_all();
  for (Value* value : residency_.evictable_values()) residency_.evict(value);
}

bool Engine::start_using_host() {
  if (!residency_.start_using_host()) return false;
  advisor_->forget_plans();
  residency_.patience().start_afresh();
  return true;
}

void Engine::stop_using_host_if_empty() {
  if (residency_.stop_using_host_if_empty()) advisor_->forget_plans();
}

void Engine::set_host_capacity(Link& link, size_t capacity) {
  advisor_->abandon();
  const size_t before = residency_.host().capacity();
  residency_.resize_host(link, capacity);
  if (residency_.host().capacity() != before) advisor_->forget_plans();
  stop_using_host_if_empty();
}

// Whenever a part is short of room, all but a part's bytes of the arena are in use. So the host holds no more than what
// is left of all values, and must then take one more.
size_t Engine::prepare_parts(std::span<Value* const> read, std::span<Value* const> written, size_t largest_item) {
  if (!residency_.uses_host()) return SIZE_MAX;
  for (Value* value : read) end_lineage(value);
  make_writable(written);
  const size_t each = std::max(part_bytes(), largest_item);
  size_t largest = 0;
  for (const Value* value : residency_.placed_values()) largest = std::max(largest, value->bytes);
  for (const Value* value : residency_.host().values()) largest = std::max(largest, value->bytes);
  const bool is_sure =
      each <= arena().capacity() && held_bytes() + each + largest <= arena().capacity() + residency_.host().capacity();
  return is_sure ? part_bytes() : SIZE_MAX;
}

void Engine::set_capacity(size_t capacity) {
  residency_.end_loans();
  advisor_->abandon();
  const bool was_short = residency_.is_short();
  try {
    residency_.set_short(false);
    stop_using_host_if_empty();
    retrying_without_debts({}, [&] {
      make_way(0, align_down(capacity));
      residency_.resize(capacity);
    });
  } catch (...) {
    residency_.set_short(was_short);
    throw;
  }
}

}  // namespace remat::internal
