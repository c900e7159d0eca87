// The rematerialization engine. It sees sizes, costs and tasks: no shapes and no kernels. It is not thread-safe.
//
// Whatever is evicted or moved, a live value always reads as it did when it was made.
#pragma once

#include <remat/runtime/engine/debts.h>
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
  // The same, whether or not it is read; if it is, it is also the last of the inputs. Should it have no lineage by the
  // time that the call runs, it is written as state instead, and the call has no output.
  Value* target = nullptr;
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
  // A value with this many ops behind it loses its lineage, which bounds the history that an endless loop piles up.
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
  void set_recompute_limit(uint64_t limit) { residency_.patience().set_recompute_limit(limit); }
  void set_depth_limit(uint32_t limit) { depth_limit_ = limit; }

  Autopilot& autopilot() { return autopilot_; }
  Residency& residency() { return residency_; }
  const Lineage& lineage() const { return lineage_; }
  const Arena& arena() const { return residency_.arena(); }
  const Counters& counters() const { return residency_.counters(); }
  // What a plain device would hold.
  size_t live_bytes() const { return live_bytes_; }
  size_t bytes_set_aside() const { return bytes_set_aside_; }

 private:
  template <class Attempt>
  auto retrying_without_debts(std::span<Value* const> operands, Attempt attempt);
  void place_new(Value* value, size_t hint);
  void prepare(Call& call);
  Values try_execute(Call& call);
  void end_lineage(Value* value);
  void forget(Value* value);
  void on_destroy(Value* value);
  size_t held_bytes() const { return live_bytes_ + debts_.bytes(); }

  // engine_writes.cc
  void detach_from_recipes(std::span<Value* const> values);
  void part_from_readers(Value* value);
  void preserve(Value* value);

  // engine_debts.cc
  // Call before `bytes` more are placed in an arena of this capacity.
  void make_way(size_t bytes, size_t capacity);
  void review_debts();
  void free_debts(size_t bytes);
  bool free_debts_after_failure(std::span<Value* const> operands);
  bool try_to_fix(std::vector<Value*> values);
  bool try_to_pay_for_copy(double ns);
  bool try_to_set_aside(Value* value);
  void trim_lineage();

  Memory& memory_;
  size_t bytes_set_aside_ = 0;  // outlives the lineage, whose recipes count themselves out of it
  Lineage lineage_;
  Residency residency_;
  Runner runner_;
  Autopilot autopilot_;
  std::string policy_ = "auto";
  std::vector<CallObserver*> observers_;
  uint32_t depth_limit_ = kDefaultDepthLimit;
  size_t trim_at_ = SIZE_MAX;  // recipes
  size_t live_bytes_ = 0;
  Debts debts_;
  bool needs_review_ = false;
  int64_t review_credit_ = 0;
  double copies_ns_ = 0;
};

// The statistics that the engine knows, with the totals of `ops`.
Stats summarize(Engine& engine, std::vector<OpStats> ops);

}  // namespace remat::internal
