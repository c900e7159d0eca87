#include <remat/runtime/engine/engine.h>

#include <remat/device/check.h>

#include <algorithm>

namespace remat::internal {

Engine::Engine(Memory& memory, size_t capacity)
    : memory_(memory),
      residency_(lineage_, memory, capacity),
      runner_(lineage_, residency_, memory),
      autopilot_(residency_, runner_) {}

// Released inputs that are kept for their descendants must not be the reason that a program runs out of memory.
template <class Attempt>
auto Engine::shedding_on_failure(Attempt attempt) {
  shed_old_retained();
  while (true) {
    try {
      return attempt();
    } catch (const OutOfMemory&) {
      autopilot_.abandon_step();
      if (residency_.failure_was_planted() || !shed_retained(retained_.size(), 1)) throw;
    } catch (...) {
      autopilot_.abandon_step();
      throw;
    }
  }
}

void Engine::place_new(Value* value, size_t hint) {
  try {
    residency_.place(value, hint);
  } catch (...) {
    forget(value);
    throw;
  }
  residency_.mark_filled(value);
}

Value* Engine::allocate(size_t bytes, const char* label, const Spec* spec) {
  return shedding_on_failure([&] {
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
  return shedding_on_failure([&] { return try_execute(call); });
}

Values Engine::try_execute(Call& call) {
  if (!call.state.empty()) make_writable(call.state);
  for (Value* input : call.inputs) {
    if (input->depth >= depth_limit_) fix(input);
  }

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
  if (value->readers == nullptr) {
    lineage_.collect(value, [this](Value* dead) { on_destroy(dead); });
  } else if (value->fixed) {
    retain(value);
  } else if (!autopilot_.controls(*value)) {
    residency_.drop(value);
  }
}

void Engine::on_destroy(Value* value) {
  autopilot_.on_destroy(*value);
  if (value->fixed && !retained_.empty() && retained_.erase(value->id) > 0) {
    retained_bytes_ -= value->bytes;
    retained_after_shedding_ = std::min(retained_after_shedding_, retained_.size());
  }
  residency_.drop(value);
}

void Engine::materialize(std::span<Value* const> values) {
  shedding_on_failure([&] {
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
  residency_.resize(capacity);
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
  require(score != nullptr, "set_policy: the score function is empty");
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
