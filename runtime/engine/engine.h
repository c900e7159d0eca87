// The rematerialization engine. It sees sizes, costs and tasks: no shapes and no kernels. It is not thread-safe.
//
// Whatever is evicted or moved, a live value always reads as it did when it was made.
//
//     driver --Call--> Engine --events--> Observers
//                      |  ^
//                      |  +--advice--- Advisor
//                      |
//                      +-- Lineage     which values exist, and how each is made
//                      +-- Residency   which of them hold bytes, and where; its Candidates choose the victims
//                      +-- Runner      runs a recipe, after whatever it lacks
//                      +-- Debts       what only lineage keeps
#pragma once

#include <remat/runtime/engine/advisor.h>
#include <remat/runtime/engine/debts.h>
#include <remat/runtime/engine/lineage.h>
#include <remat/runtime/engine/observer.h>
#include <remat/runtime/engine/residency.h>
#include <remat/runtime/engine/runner.h>

#include <memory>
#include <span>

namespace remat::internal {

class Engine {
 public:
  // A value with this many ops behind it loses its lineage, which bounds the history that an endless loop piles up.
  static constexpr uint32_t kDefaultDepthLimit = 4096;

  Engine(Memory& memory, size_t capacity);

  // The caller owns each value returned, and hands it back with release().
  Value* allocate(size_t bytes, const char* name);
  Values execute(Call call);
  void release(Value* value);
  // Stands for bytes that lie elsewhere, so that recipes can read them and make_writable() can find those recipes.
  Value* add_outsider(const char* name) { return lineage_.add_outsider(name); }

  // An output of a call that reads and writes nothing. It takes no room until it is needed.
  Value* add_blank(size_t bytes, Call call);

  // These two may be called while a task runs: they evict and move, but never recompute. The value has no lineage, and
  // nothing may read it until the task has ended.
  Value* allocate_inside(size_t bytes, const char* name, size_t hint);
  void release_inside(Value* value);

  // While the program fits, joins up to this many spare bytes into one hole. It frees debts and moves, and never
  // evicts. That serves work which will allocate between blocks that cannot move, and settles which values have
  // lineage.
  void open_spare_hole(size_t bytes);

  void materialize(std::span<Value* const> values);
  // Materializes the value. The offset holds until the next call that can allocate.
  size_t locate(Value* value);
  // The same, for a value that is new or was made writable.
  size_t locate_for_writing(Value* value);

  // The value is never recomputed from now on.
  void end_lineage(Value* value);
  // The same for several, as far as there is room. Returns whether there was for all.
  bool try_to_end_lineage(std::vector<Value*> values);
  // Ends the values' lineage, and sees to it that no recipe reads them, so that the caller may overwrite their bytes.
  void make_writable(std::span<Value* const> values);
  // What each part of an op on many values should use, so that several parts fit in what is fetched ahead.
  size_t part_bytes() const { return residency_.window_bytes() / 4; }
  // For a write to many items that may go as several calls, but must not stop halfway. Returns the most bytes that a
  // call of several items may use. No such call will then run out of memory, nor one of a single item. With SIZE_MAX it
  // must go as one call.
  size_t prepare_parts(std::span<Value* const> read, std::span<Value* const> written, size_t largest_item);

  // False if the value has no lineage.
  bool evict(Value* value);
  void evict_all();

  void set_capacity(size_t capacity);
  // The host is first used when a request would otherwise fail, so whatever runs without it runs just the same.
  void set_host_capacity(Link& link, size_t capacity);
  // An empty function stands for cost / (size x staleness).
  void set_score(EvictionScore score) { residency_.set_score(std::move(score)); }
  // Null for none. There is at most one.
  void set_advisor(Advisor* advisor) { advisor_ = advisor != nullptr ? advisor : &no_advice_; }
  void set_recompute_limit(uint64_t limit) { residency_.patience().set_recompute_limit(limit); }
  void set_depth_limit(uint32_t limit) { depth_limit_ = limit; }

  // For a Subscription.
  Observers& observers() { return observers_; }
  Runner& runner() { return runner_; }
  Lineage& lineage() { return lineage_; }
  Residency& residency() { return residency_; }
  const Arena& arena() const { return residency_.arena(); }
  const Counters& counters() const { return residency_.counters(); }
  // What a plain device would hold.
  size_t live_bytes() const { return live_bytes_; }
  size_t bytes_set_aside() const { return bytes_set_aside_; }

 private:
  template <class Attempt>
  auto retrying_without_debts(std::span<Value* const> operands, Attempt attempt);
  bool start_using_host();
  void stop_using_host_if_empty();
  void place_new(Value* value, size_t hint);
  void place_or_forget(Value* value, size_t hint);
  void prepare(Call& call);
  Recipe* add_recipe_for(Call& call);
  Values try_execute(Call& call);
  void conclude(Call& call, Recipe& recipe, Values& outputs);
  void lose_lineage(Value* value);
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
  bool try_to_pay_for_copy(double ns);
  bool try_to_set_aside(Value* value);
  void trim_lineage();

  Memory& memory_;
  size_t bytes_set_aside_ = 0;  // outlives the lineage, whose recipes count themselves out of it
  Observers observers_;
  Lineage lineage_;
  Residency residency_;
  Runner runner_;
  Advisor no_advice_;
  Advisor* advisor_ = &no_advice_;
  uint32_t depth_limit_ = kDefaultDepthLimit;
  size_t trim_at_ = SIZE_MAX;  // recipes
  size_t live_bytes_ = 0;
  size_t doubled_bytes_ = 0;  // of those, the old versions that the running call replaces
  Debts debts_;
  bool needs_review_ = false;
  int64_t review_credit_ = 0;
  double copies_ns_ = 0;
};

}  // namespace remat::internal
