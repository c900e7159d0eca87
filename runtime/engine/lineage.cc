#include <remat/runtime/engine/lineage.h>

#include <algorithm>
#include <utility>

namespace remat::internal {
namespace {

void link_reader(Use& use, Value* value) {
  use.value = value;
  use.previous = nullptr;
  use.next = std::exchange(value->readers, &use);
  if (use.next != nullptr) use.next->previous = &use;
}

void unlink_reader(Use& use) {
  (use.previous == nullptr ? use.value->readers : use.previous->next) = use.next;
  if (use.next != nullptr) use.next->previous = use.previous;
}

bool has_lineage(const Recipe::Output& output) { return output.value != nullptr && output.value->has_lineage; }

}  // namespace

Value* Lineage::new_value(size_t bytes, uint64_t id) {
  Value* value = values_.acquire();
  value->bytes = block_bytes(bytes);
  value->id = id;
  return value;
}

Value* Lineage::add_value(size_t bytes, const char* name) {
  Value* value = new_value(bytes, next_id_++);
  observers_.tell<&Observer::on_create>(*value, name, bytes);
  return value;
}

Value* Lineage::add_twin(const Value& original) {
  Value* twin = new_value(original.bytes, next_id_++);
  observers_.tell<&Observer::on_create_twin>(*twin, original);
  return twin;
}

Value* Lineage::add_external(const char* name) {
  Value* value = new_value(0, next_id_++);
  value->bytes = 0;
  value->resident = true;
  observers_.tell<&Observer::on_create>(*value, name, size_t{0});
  return value;
}

Value* Lineage::add_scratch(const Recipe& recipe, size_t bytes, uint64_t id) {
  Value* scratch = new_value(bytes, id);
  observers_.tell<&Observer::on_create_scratch>(*scratch, recipe);
  return scratch;
}

Recipe* Lineage::add_recipe(std::span<Value* const> inputs) {
  Recipe* recipe = recipes_.acquire();
  observers_.tell<&Observer::on_create_recipe>(*recipe);
  set_inputs(recipe, inputs);
  return recipe;
}

void Lineage::set_inputs(Recipe* recipe, std::span<Value* const> inputs) {
  for (Use& input : recipe->inputs) unlink_reader(input);
  recipe->inputs.resize(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    recipe->inputs[i].recipe = recipe;
    link_reader(recipe->inputs[i], inputs[i]);
  }
}

void Lineage::adopt_outputs(Recipe* recipe) {
  uint32_t depth = 0;
  for (const Use& input : recipe->inputs) depth = std::max(depth, input.value->depth);
  for (const Recipe::Output& output : recipe->outputs) {
    output.value->producer = recipe;
    output.value->has_lineage = true;
    output.value->depth = depth + 1;
  }
}

void Lineage::leave_producer(Value* value) {
  if (value->producer == nullptr) return;
  for (Recipe::Output& output : std::exchange(value->producer, nullptr)->outputs) {
    if (output.value == value) output.value = nullptr;
  }
}

void Lineage::collect(Value* value, OnDestroy on_destroy) {
  unread_.push_back(value);
  drain(on_destroy);
}

void Lineage::collect(Recipe* recipe, OnDestroy on_destroy) {
  destroy_if_unneeded(recipe);
  drain(on_destroy);
}

void Lineage::drain(OnDestroy on_destroy) {
  while (!unread_.empty()) {
    Value* value = unread_.back();
    unread_.pop_back();
    destroy_if_unneeded(value, on_destroy);
  }
}

void Lineage::destroy_if_unneeded(Value* value, OnDestroy on_destroy) {
  if (value->live || value->readers != nullptr) return;
  on_destroy(value);
  if (Recipe* producer = value->producer) {
    leave_producer(value);
    destroy_if_unneeded(producer);
  }
  values_.recycle(value);
}

void Lineage::destroy_if_unneeded(Recipe* recipe) {
  if (std::any_of(recipe->outputs.begin(), recipe->outputs.end(), has_lineage)) return;
  for (const Recipe::Output& output : recipe->outputs) {
    if (output.value != nullptr) output.value->producer = nullptr;
  }
  for (Use& input : recipe->inputs) {
    unlink_reader(input);
    if (!input.value->live && input.value->readers == nullptr) unread_.push_back(input.value);
  }
  recipes_.recycle(recipe);
}

void Lineage::transfer_readers(Value* from, Value* to) {
  while (Use* use = from->readers) {
    unlink_reader(*use);
    link_reader(*use, to);
  }
}

std::optional<std::vector<Value*>> Lineage::nearest_live_dependents(std::span<Value* const> sources,
                                                                    size_t byte_limit) {
  ++visit_;
  std::vector<Value*> found;
  size_t bytes = 0;
  walk_.assign(sources.begin(), sources.end());
  while (!walk_.empty()) {
    const Value* value = walk_.back();
    walk_.pop_back();
    for (const Use* use = value->readers; use != nullptr; use = use->next) {
      if (!first_visit(use->recipe)) continue;
      for (const Recipe::Output& output : use->recipe->outputs) {
        if (!has_lineage(output)) continue;
        if (!output.value->live) {
          walk_.push_back(output.value);
          continue;
        }
        found.push_back(output.value);
        bytes += output.bytes;
        if (bytes > byte_limit) return std::nullopt;
      }
    }
  }
  return found;
}

// Each source marks with a number of its own, so a recipe tells which source came first.
std::vector<Lineage::Reach> Lineage::reach_of_each(std::span<Value* const> sources) {
  const uint64_t first_mark = visit_ + 1;
  std::vector<Reach> reaches(sources.size());
  for (size_t source = 0; source < sources.size(); ++source) {
    ++visit_;
    for (walk_.assign(1, sources[source]); !walk_.empty();) {
      const Value* value = walk_.back();
      walk_.pop_back();
      for (const Use* use = value->readers; use != nullptr; use = use->next) {
        const uint64_t mark = use->recipe->visit;
        if (mark >= first_mark && mark != visit_) {
          ++work_;
          reaches[source].met.push_back(mark - first_mark);
        } else if (first_visit(use->recipe)) {
          for (const Recipe::Output& output : use->recipe->outputs) {
            if (!has_lineage(output)) continue;
            output.value->live ? reaches[source].dependents.push_back(output.value) : walk_.push_back(output.value);
          }
        }
      }
    }
  }
  return reaches;
}

}  // namespace remat::internal
