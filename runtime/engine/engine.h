// The rematerialization engine. It sees sizes, costs and tasks: no shapes and no kernels. It is not thread-safe.
//
// Whatever is evicted or moved, a live value always reads as it did when it was made.
#pragma once

#include <absl/container/btree_map.h>

#include <remat/runtime/engine/lineage.h>
#include <remat/runtime/engine/residency.h>
#include <remat/runtime/engine/runner.h>
#include <remat/runtime/planning/autopilot.h>
#include <remat/runtime/stats.h>

#include <memory>
#include <span>

namespace remat::internal {

struct Call {
  std::unique_ptr<Task> task{};
  const char* label = "";
  std::span<Value* const> inputs{};
  std::span<const size_t> output_bytes{};
  // Written in place by the first run alone. A replayable call's outputs must not depend on them.
  std::span<Value* const> state{};
  size_t workspace_bytes = 0;
  double cost_ns = 0;
  // Equal for calls that do the same work.
  uint64_t signature = 0;
  // Output 0 is the next version of this input, which the caller releases afterwards.
  int overwritten_input = -1;
  // False if a second run might give other bits: the outputs then get no lineage.
  bool replayable = true;
};

using Values = absl::InlinedVector<Value*, 2>;

// Sees what the engine is asked to do, once it has succeeded.
class CallObserver {
 public:
  virtual ~CallObserver() = default;
  virtual void on_run(const Call& call, std::span<Value* const> outputs) = 0;
  virtual void on_allocate(const Value& value) = 0;
  virtual void on_read(std::span<Value* const> values) = 0;
  virtual void on_fix(const Value& value) = 0;
  virtual void on_release(const Value& value) = 0;
};

class Engine {
 public:
  // An input this deep loses its lineage, which bounds the history that an endless loop can pile up.
  static constexpr uint32_t kDefaultDepthLimit = 4096;

  Engine(Memory& memory, size_t capacity);

  // The caller owns each value returned, and hands it back with release().
  Value* allocate(size_t bytes, const char* label, const Spec* spec = nullptr);
  Values execute(Call call);
  void release(Value* value);

  void materialize(std::span<Value* const> values);
  // Materializes the value. The offset holds until the next call that can allocate.
  size_t locate(Value* value);

  // Ends the value's lineage: it stays resident from now on.
  void fix(Value* value);
  // Fixes the values, and sees to it that no recipe reads them, so that the caller may overwrite their bytes.
  void make_writable(std::span<Value* const> values);

  // False if the value has no lineage.
  bool evict(Value* value);
  void evict_all();

  void set_capacity(size_t capacity);
  // "auto", "dtr", "lru" or "size".
  void set_policy(const std::string& name);
  void set_policy(EvictionScore score);
  const std::string& policy() const { return policy_; }
  void add_observer(CallObserver* observer) { observers_.push_back(observer); }
  void remove_observer(CallObserver* observer) { std::erase(observers_, observer); }
  void set_recompute_limit(uint64_t limit) { runner_.set_recompute_limit(limit); }
  void set_depth_limit(uint32_t limit) { depth_limit_ = limit; }

  Autopilot& autopilot() { return autopilot_; }
  Residency& residency() { return residency_; }
  const Lineage& lineage() const { return lineage_; }
  const Arena& arena() const { return residency_.arena(); }
  const Counters& counters() const { return residency_.counters(); }

 private:
  void place_new(Value* value, size_t hint);
  Values try_execute(Call& call);
  void forget(Value* value);
  void on_destroy(Value* value);
  void retain(Value* value);
  bool fix_dependents(std::span<Value* const> sources, size_t byte_limit);
  void preserve(Value* value);
  bool shed_retained(size_t count, size_t gain_factor);
  void shed_old_retained();
  template <class Attempt>
  auto shedding_on_failure(Attempt attempt);

  Memory& memory_;
  Lineage lineage_;
  Residency residency_;
  Runner runner_;
  Autopilot autopilot_;
  std::string policy_ = "auto";
  std::vector<CallObserver*> observers_;
  uint32_t depth_limit_ = kDefaultDepthLimit;
  // Fixed values that the program has released, but that recipes still read; by id.
  absl::btree_map<uint64_t, Value*> retained_;
  size_t retained_bytes_ = 0;
  size_t retained_after_shedding_ = 0;
};

// The statistics that the engine knows, with the totals of `ops`.
Stats summarize(Engine& engine, std::vector<OpStats> ops);

}  // namespace remat::internal
