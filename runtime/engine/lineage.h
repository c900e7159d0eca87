// The graph of values and of the recipes that can make them again.
//
// - A value is one version of a storage. It is live while the program holds it, and exists while it is live or some
//   recipe reads it.
// - A fixed value has no lineage: it is always resident, and recomputation stops there.
// - A recipe exists while one of its outputs exists and is not fixed.
#pragma once

#include <absl/container/inlined_vector.h>
#include <absl/functional/function_ref.h>

#include <remat/allocator/arena.h>
#include <remat/allocator/pool.h>
#include <remat/runtime/origin.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace remat::internal {

// Even an empty value has a block.
constexpr size_t block_bytes(size_t bytes) { return bytes == 0 ? kAlignment : align_up(bytes); }

// Where a run's operands lie in the arena. The offsets hold only until Task::run returns.
struct Placement {
  std::span<const size_t> inputs;
  std::span<const size_t> outputs;
  std::span<const size_t> state;  // empty when recomputing
  size_t workspace = 0;
  bool first_run = true;
};

struct Spec;

// The engine's whole view of an op.
class Task {
 public:
  virtual ~Task() = default;
  virtual void run(const Placement& placement) = 0;
  virtual void on_output_evicted(size_t /*bytes*/) {}
  virtual const Spec* output_spec(size_t /*index*/) const { return nullptr; }
};

struct Recipe;
struct Value;

// A recipe's reference to an input, linked into that value's list of readers.
struct Use {
  Value* value = nullptr;
  Recipe* recipe = nullptr;
  Use* previous = nullptr;
  Use* next = nullptr;
};

struct Value {
  size_t bytes = 0;
  double last_use_ns = 0;
  Recipe* producer = nullptr;  // a fixed value keeps it while a sibling needs the recipe
  Use* readers = nullptr;
  Block* block = nullptr;
  bool resident = false;  // it has a block and the block holds its bytes
  bool live = true;
  bool fixed = true;
  bool was_filled = false;
  uint32_t pins = 0;        // not to be evicted
  uint32_t urgency = 0;     // 0 unless a pending recipe wants it; the sooner that runs, the higher
  float least_cost_ns = 0;  // of evicting it,
  uint32_t costed_in = 0;   // as this round of choices found
  uint32_t depth = 0;       // the longest chain of recipes behind it
  uint32_t candidate_slot = 0;
  uint32_t index_in_step = 0;
  uint64_t last_resort_until = 0;      // the choice before which it is taken to stay so
  size_t irreplaceable_in = SIZE_MAX;  // the room in which it was last found to be so
  uint64_t step = 0;                   // the last recorded step that made or read it
  uint64_t id = 0;

  // For reports alone.
  const char* label = "";      // the op that made it, or who holds it
  const Spec* spec = nullptr;  // while it is live
  Origin origin{};
  MemoryKind kind = MemoryKind::kActivations;
  uint16_t padding = 0;  // what alignment added
};

struct Recipe {
  struct Output {
    Value* value;  // null once it no longer exists
    size_t bytes;
    uint64_t id;
  };

  double cost_ns = 0;
  uint64_t visit = 0;
  absl::InlinedVector<Use, 4> inputs;
  absl::InlinedVector<Output, 2> outputs;
  std::unique_ptr<Task> task;
  size_t workspace_bytes = 0;
  int overwritten_input = -1;  // output 0 starts as this input's bytes
  Origin origin;
  const char* label = "";
};

// A released value is needed again only if a live one is rebuilt through it, so its cost counts for less.
inline constexpr double kReleasedWeight = 0.3;

class Lineage {
 public:
  // `on_destroy` sees each value just before it ceases to exist.
  using OnDestroy = absl::FunctionRef<void(Value*)>;

  // A fixed, live value with no block yet.
  Value* add_value(size_t bytes, const char* label);
  // The same, with the size and the owner of `other`.
  Value* add_twin(const Value& other);
  // A recipe that reads `inputs` and has no outputs yet.
  Recipe* add_recipe(std::span<Value* const> inputs);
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
  // than `byte_limit`. Once these are fixed, no recipe reads the sources.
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
  // Whether `room` is enough to make `value` from fixed values, running each ancestor once and in the original order.
  bool rebuild_fits(const Value& value, size_t room);

  // The steps that all walks have taken. Unlike a clock, it repeats from run to run.
  uint64_t work() const { return work_; }
  void count_work(uint64_t steps) { work_ += steps; }
  uint64_t next_id() const { return next_id_; }
  size_t value_count() const { return values_.in_use(); }
  size_t recipe_count() const { return recipes_.in_use(); }

 private:
  void destroy_if_unneeded(Value* value, OnDestroy on_destroy);
  void destroy_if_unneeded(Recipe* recipe);
  void drain(OnDestroy on_destroy);
  bool first_visit(Recipe* recipe) {
    ++work_;
    return std::exchange(recipe->visit, visit_) != visit_;
  }

  Pool<Value> values_;
  Pool<Recipe> recipes_;
  uint64_t next_id_ = 0;
  uint64_t visit_ = 0;
  uint64_t work_ = 0;
  std::vector<Value*> unread_;
  std::vector<const Value*> walk_;
  std::vector<Recipe*> ancestry_;
};

}  // namespace remat::internal
