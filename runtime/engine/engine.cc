#include <remat/runtime/engine/engine.h>

#include <remat/device/check.h>

#include <algorithm>

namespace remat::internal {

Engine::Engine(Memory& memory, size_t capacity)
    : memory_(memory),
      residency_(lineage_, memory, capacity),
      runner_(lineage_, residency_, memory),
      autopilot_(residency_, runner_) {}

template <class Attempt>
auto Engine::retrying_without_debts(std::span<Value* const> operands, Attempt attempt) {
  const bool was_short = residency_.is_short();
  const uint64_t evictions = counters().evictions;
  for (bool is_retry = false;; is_retry = true) {
    try {
      return attempt();
    } catch (const OutOfMemory&) {
      autopilot_.abandon_step();
      if (!is_retry && !residency_.failure_was_planted() && free_debts_after_failure(operands)) continue;
      residency_.patience().start_afresh();
      // A program that catches this and asks for less may still be one that fits a plain device.
      if (counters().evictions == evictions) residency_.set_short(was_short);
      throw;
    } catch (...) {
      autopilot_.abandon_step();
      throw;
    }
  }
}

void Engine::place_new(Value* value, size_t hint) {
  live_bytes_ += value->bytes;
  residency_.patience().begin_op(residency_.now_ns());
  try {
    residency_.place(value, hint);
  } catch (...) {
    forget(value);
    throw;
  }
  residency_.mark_filled(value);
}

Value* Engine::allocate(size_t bytes, const char* label, const Spec* spec) {
  return retrying_without_debts({}, [&] {
    make_way(block_bytes(bytes), arena().capacity());
    const PlacementHints hints = autopilot_.before_allocation(bytes);
    Value* value = lineage_.add_value(bytes, label);
    value->spec = spec;
    place_new(value, hints.empty() ? PlacementHint::kWithLasting : hints[0]);
    for (CallObserver* observer : observers_) observer->on_allocate(*value);
    autopilot_.after_stage({&value, 1});
    return value;
  });
}

Values Engine::execute(Call call) {
  return retrying_without_debts(call.inputs, [&] { return try_execute(call); });
}

// Settles which values have lineage, and so whether a write makes a new version.
void Engine::prepare(Call& call) {
  trim_lineage();
  for (Value* input : call.inputs) {
    if (input->depth >= depth_limit_) end_lineage(input);
  }
  size_t bytes = align_up(call.workspace_bytes);
  if (call.target == nullptr) {
    for (const size_t output : call.output_bytes) bytes += block_bytes(output);
  }
  if (!call.state.empty()) detach_from_recipes(call.state);
  make_way(bytes, arena().capacity());
  if (call.target == nullptr || call.output_bytes.empty()) return;

  if (call.target->fixed || !call.replayable) {
    if (std::exchange(call.overwritten_input, -1) >= 0) call.inputs = call.inputs.first(call.inputs.size() - 1);
    call.output_bytes = {};
    call.state = {&call.target, 1};
    detach_from_recipes(call.state);
    make_way(bytes, arena().capacity());
  } else if (call.overwritten_input < 0 && !residency_.is_short()) {
    residency_.drop(call.target);  // the new version takes its room, as it would on a plain device
  }
}

Values Engine::try_execute(Call& call) {
  prepare(call);
  const PlacementHints hints = autopilot_.before_run(call);

  Recipe* recipe = lineage_.add_recipe(call.inputs);
  recipe->task = std::move(call.task);
  recipe->label = call.label;
  recipe->cost_ns = call.cost_ns;
  recipe->workspace_bytes = call.workspace_bytes;
  recipe->overwritten_input = call.overwritten_input;
  Values outputs;
  for (const size_t bytes : call.output_bytes) {
    Value* output = outputs.emplace_back(lineage_.add_value(bytes, call.label));
    recipe->outputs.push_back({output, output->bytes, output->id});
    live_bytes_ += output->bytes;
  }
  const bool keeps_recipe = call.replayable && !outputs.empty();
  if (keeps_recipe) Lineage::adopt_outputs(recipe);

  const auto on_destroy_value = [this](Value* value) { on_destroy(value); };
  try {
    runner_.run_first(recipe, call.state, hints);
  } catch (...) {
    call.task = std::move(recipe->task);
    if (!keeps_recipe) lineage_.collect(recipe, on_destroy_value);
    for (Value* output : outputs) forget(output);
    throw;
  }
  if (!keeps_recipe) lineage_.collect(recipe, on_destroy_value);
  for (CallObserver* observer : observers_) observer->on_run(call, outputs);
  autopilot_.after_stage(outputs);
  return outputs;
}

void Engine::release(Value* value) {
  for (CallObserver* observer : observers_) observer->on_release(*value);
  autopilot_.on_release(*value);
  forget(value);
  autopilot_.check_for_end();
}

void Engine::forget(Value* value) {
  value->live = false;
  value->spec = nullptr;
  live_bytes_ -= value->bytes;
  // Any release may leave a debt with smaller dependents. That can wait for the next debt while memory is spare.
  needs_review_ = needs_review_ || residency_.is_short() || (value->fixed && value->readers != nullptr);
  if (value->readers == nullptr) {
    lineage_.collect(value, [this](Value* dead) { on_destroy(dead); });
  } else if (value->fixed) {
    debts_.add(value);
  } else if (!autopilot_.controls(*value)) {
    residency_.drop(value);
  }
}

void Engine::on_destroy(Value* value) {
  autopilot_.on_destroy(*value);
  if (value->fixed && debts_.count() > 0) debts_.remove(value);
  residency_.drop(value);
}

void Engine::materialize(std::span<Value* const> values) {
  retrying_without_debts(values, [&] {
    autopilot_.before_read(values);
    runner_.materialize(values);
  });
  for (CallObserver* observer : observers_) observer->on_read(values);
}

size_t Engine::locate(Value* value) {
  materialize({&value, 1});
  return value->block->offset;
}

void Engine::fix(Value* value) {
  retrying_without_debts({&value, 1}, [&] { end_lineage(value); });
}

void Engine::make_writable(std::span<Value* const> values) {
  retrying_without_debts(values, [&] { detach_from_recipes(values); });
}

void Engine::end_lineage(Value* value) {
  if (!value->fixed) runner_.materialize({&value, 1});
  for (CallObserver* observer : observers_) observer->on_fix(*value);
  if (value->fixed) return;
  residency_.exempt(value);
  value->fixed = true;
  value->depth = 0;
  autopilot_.on_fix(*value);
  lineage_.collect(value->producer, [this](Value* dead) { on_destroy(dead); });
  autopilot_.check_for_end();
}

bool Engine::evict(Value* value) {
  if (value->fixed) return false;
  if (value->resident) residency_.evict(value);
  return true;
}

void Engine::evict_all() {
  for (Value* value : residency_.evictable_values()) residency_.evict(value);
}

void Engine::set_capacity(size_t capacity) {
  autopilot_.abandon_step();
  const bool was_short = residency_.is_short();
  try {
    residency_.set_short(false);
    retrying_without_debts({}, [&] {
      make_way(0, align_down(capacity));
      residency_.resize(capacity);
    });
  } catch (...) {
    residency_.set_short(was_short);
    throw;
  }
}

void Engine::set_policy(const std::string& name) {
  if (name == "lru") {
    set_policy([](const EvictionCandidate& candidate) { return 1 / candidate.staleness_ns; });
  } else if (name == "size") {
    set_policy([](const EvictionCandidate& candidate) { return 1 / static_cast<double>(candidate.bytes); });
  } else {
    require(name == "auto" || name == "dtr", "there is no policy \"", name, "\"; choose auto, dtr, lru or size");
    residency_.set_score({});
    autopilot_.set_enabled(name == "auto");
  }
  policy_ = name;
}

void Engine::set_policy(EvictionScore score) {
  residency_.set_score(std::move(score));
  autopilot_.set_enabled(false);
  policy_ = "custom";
}

Stats summarize(Engine& engine, std::vector<OpStats> ops) {
  std::sort(ops.begin(), ops.end(), [](const OpStats& a, const OpStats& b) {
    return std::tie(b.recompute_ns, b.compute_ns, a.name) < std::tie(a.recompute_ns, a.compute_ns, b.name);
  });
  const Counters& counters = engine.counters();
  Stats stats;
  stats.policy = engine.policy();
  stats.budget_bytes = engine.arena().capacity();
  stats.peak_bytes = counters.peak_bytes;
  stats.resident_bytes = engine.arena().used_bytes();
  stats.unevictable_bytes = engine.residency().unevictable_bytes();
  stats.evictions = counters.evictions;
  stats.evicted_bytes = counters.evicted_bytes;
  stats.recomputations = counters.recomputations;
  stats.moves = counters.moves;
  stats.moved_bytes = counters.moved_bytes;
  stats.preserved_bytes = counters.preserved_bytes;
  stats.set_aside_bytes = engine.bytes_set_aside();
  stats.lineage_ops = engine.lineage().recipe_count();
  stats.planned_ops = counters.planned_stages;
  for (const OpStats& op : ops) {
    stats.compute_ns += op.compute_ns;
    stats.recompute_ns += op.recompute_ns;
  }
  stats.ops = std::move(ops);
  return stats;
}

}  // namespace remat::internal
