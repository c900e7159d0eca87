// Owns the values and the recipes, destroys those that are no longer needed, and walks from one to the next.
#pragma once

#include <absl/functional/function_ref.h>

#include <remat/runtime/engine/observer.h>
#include <remat/runtime/engine/value.h>

#include <optional>
#include <utility>
#include <vector>

namespace remat::internal {

// A released value is needed again only if a live one is rebuilt through it, so its cost counts for less.
inline constexpr double kReleasedWeight = 0.3;

class Lineage {
 public:
  // `on_destroy` sees each value just before it ceases to exist.
  using OnDestroy = absl::FunctionRef<void(Value*)>;

  explicit Lineage(const Observers& observers) : observers_(observers) {}

  // A live value with no lineage, and no block yet.
  Value* add_value(size_t bytes, const char* name);
  // The same, to hold the bytes of `original`.
  Value* add_twin(const Value& original);
  // The same, but it counts as resident and never gets a block.
  Value* add_external(const char* name);
  // A value for one run of the recipe. It takes no new id, and nothing may read it.
  Value* add_scratch(const Recipe& recipe, size_t bytes, uint64_t id);
  void remove_scratch(Value* scratch) { values_.recycle(scratch); }
  // A recipe that reads `inputs` and has no outputs yet.
  Recipe* add_recipe(std::span<Value* const> inputs);
  // Changes the inputs of one that has no outputs. Both the old and the new are live.
  static void set_inputs(Recipe* recipe, std::span<Value* const> inputs);
  // Gives the recipe's outputs their lineage.
  static void adopt_outputs(Recipe* recipe);

  // The recipe no longer counts the value among its outputs.
  static void leave_producer(Value* value);

  // Each destroys what the change leaves unneeded.
  void collect(Value* value, OnDestroy on_destroy);
  void collect(Recipe* recipe, OnDestroy on_destroy);

  // Every recipe that reads `from` reads `to` instead.
  static void transfer_readers(Value* from, Value* to);

  // The live values that are recomputed from `sources` with no live value in between; nothing if they hold more
  // than `byte_limit`. Once these lose their lineage, no recipe reads the sources.
  std::optional<std::vector<Value*>> nearest_live_dependents(std::span<Value* const> sources, size_t byte_limit);

  // What one source adds to those before it: its nearest live dependents, and the earlier sources that it runs into.
  struct Reach {
    absl::InlinedVector<Value*, 2> dependents;
    absl::InlinedVector<size_t, 2> met;
  };
  std::vector<Reach> reach_of_each(std::span<Value* const> sources);

  // The live ones among `values` with `limit` released recipes behind them, not counting those behind an older one.
  std::vector<Value*> with_long_history(std::vector<Value*> values, size_t limit);

  // What evicting `value` puts at stake: its own recipe, the absent values that it is made from, and the absent
  // values that are made from it. It stops counting at `ceiling`, and far out in a large neighbourhood.
  double neighbourhood_cost(const Value& value, size_t capacity, double ceiling);

  // The recipes that must run to make `values` resident, newest first. The result holds until the next call.
  std::span<Recipe* const> absent_ancestry(std::span<const Value* const> values);
  // Whether the released values just behind `value` are very many or hold more than `byte_limit`, as a gradient's do.
  bool has_lost_ancestry(const Value& value, size_t byte_limit);
  // Whether `room` is enough to make `value` from values without lineage, running each ancestor once and in the
  // original order.
  bool rebuild_fits(const Value& value, size_t room);

  // The steps that all walks have taken. Unlike a clock, it repeats from run to run.
  uint64_t work() const { return work_; }
  void count_work(uint64_t steps) { work_ += steps; }
  uint64_t next_id() const { return next_id_; }
  size_t value_count() const { return values_.in_use(); }
  size_t recipe_count() const { return recipes_.in_use(); }
  // For side tables.
  Slots<Value>& values() { return values_; }
  Slots<Recipe>& recipes() { return recipes_; }

 private:
  Value* new_value(size_t bytes, uint64_t id);
  void destroy_if_unneeded(Value* value, OnDestroy on_destroy);
  void destroy_if_unneeded(Recipe* recipe);
  void drain(OnDestroy on_destroy);
  bool first_visit(Recipe* recipe) {
    ++work_;
    return std::exchange(recipe->visit, visit_) != visit_;
  }

  const Observers& observers_;
  Slots<Value> values_;
  Slots<Recipe> recipes_;
  uint64_t next_id_ = 0;
  uint64_t visit_ = 0;
  uint64_t work_ = 0;
  std::vector<Value*> unread_;
  std::vector<const Value*> walk_;
  std::vector<Recipe*> ancestry_;
};

}  // namespace remat::internal
