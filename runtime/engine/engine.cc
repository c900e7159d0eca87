#include <remat/runtime/engine/engine.h>

#include <remat/device/error.h>

#include <algorithm>

namespace remat::internal {

Engine::Engine(Memory& memory, size_t capacity)
    : memory_(memory), residency_(lineage_, memory, capacity), runner_(lineage_, residency_, memory) {}

// Released inputs that are kept for their descendants must not be the reason that a program runs out of memory.
template <class Attempt>
auto Engine::shedding_on_failure(Attempt attempt) {
  shed_old_retained();
  while (true) {
    try {
      return attempt();
    } catch (const OutOfMemory&) {
      if (residency_.failure_was_planted() || !shed_retained(retained_.size(), 1)) throw;
    }
  }
}

Value* Engine::allocate(size_t bytes, const char* label) {
  return shedding_on_failure([&] {
    Value* value = lineage_.add_value(bytes, label);
    try {
      residency_.place(value, Lifetime::kLasting);
    } catch (...) {
      release(value);
      throw;
    }
    residency_.mark_filled(value);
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

  Recipe* recipe = lineage_.add_recipe(call.inputs);
  recipe->task = std::move(call.task);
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

  const auto forget = [this](Value* value) { on_destroy(value); };
  try {
    runner_.run_first(recipe, call.state);
  } catch (...) {
    call.task = std::move(recipe->task);
    if (!keeps_recipe) lineage_.collect(recipe, forget);
    for (Value* output : outputs) release(output);
    throw;
  }
  if (!keeps_recipe) lineage_.collect(recipe, forget);
  return outputs;
}

void Engine::release(Value* value) {
  value->live = false;
  if (value->readers == nullptr) {
    lineage_.collect(value, [this](Value* dead) { on_destroy(dead); });
  } else if (value->fixed) {
    retain(value);
  } else {
    residency_.drop(value);
  }
}

void Engine::on_destroy(Value* value) {
  if (value->fixed && !retained_.empty() && retained_.erase(value->id) > 0) {
    retained_bytes_ -= value->bytes;
    retained_after_shedding_ = std::min(retained_after_shedding_, retained_.size());
  }
  residency_.drop(value);
}

void Engine::materialize(std::span<Value* const> values) {
  shedding_on_failure([&] { runner_.materialize(values); });
}

size_t Engine::locate(Value* value) {
  materialize({&value, 1});
  return value->block->offset;
}

void Engine::fix(Value* value) {
  if (value->fixed) return;
  runner_.materialize({&value, 1});
  residency_.exempt(value);
  value->fixed = true;
  value->depth = 0;
  lineage_.collect(value->producer, [this](Value* dead) { on_destroy(dead); });
}

bool Engine::evict(Value* value) {
  if (value->fixed) return false;
  if (value->resident) residency_.evict(value);
  return true;
}

void Engine::evict_all() {
  for (Value* value : residency_.evictable_values()) residency_.evict(value);
}

}  // namespace remat::internal
