#pragma once

#include <remat/allocator/arena.h>
#include <remat/allocator/window.h>
#include <remat/runtime/engine/advisor.h>
#include <remat/runtime/engine/candidates.h>
#include <remat/runtime/engine/host_tier.h>
#include <remat/runtime/engine/itinerary.h>
#include <remat/runtime/engine/lineage.h>
#include <remat/runtime/engine/memory.h>
#include <remat/runtime/engine/patience.h>

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <tuple>
#include <utility>

namespace remat::internal {

// Decides which values hold bytes, and where.
class Residency final : private Tenants {
 public:
  Residency(Lineage& lineage, const Observers& observers, Memory& memory, size_t capacity);

  // Evicts until `bytes` are free in total. Throws OutOfMemory, naming the value that they are for.
  void make_room(size_t bytes, const Value& purpose);
  // The hint for a result that no plan places.
  size_t usual_place(size_t bytes) const;
  // Gives the value a block. It is not resident until it has been filled.
  void place(Value* value, size_t hint);
  void mark_filled(Value* value);
  // Frees the value's block, if it has one.
  void drop(Value* value);
  // It passes over an anchored value.
  void evict(Value* value);
  // `to` takes over the block of `from`, which becomes absent.
  void hand_over(Value* from, Value* to);
  // Call before a resident value loses its lineage.
  void exempt(Value* value) { candidates_.remove(value); }
  // Call after a resident value has gained it.
  void offer(Value* value) { candidates_.add(value); }

  // Call just before the value ceases to exist.
  void on_destroy(Value* value);

  // residency_host.cc. Until the engine starts to use the host, only values with lineage go there.
  bool uses_host() const { return uses_host_; }
  bool may_be_copying() const { return uses_host_ || host_.used_bytes() > 0; }
  // False if it has no budget, or is in use already.
  bool start_using_host() { return host_.is_on() && !std::exchange(uses_host_, true); }
  bool stop_using_host_if_empty();
  // Brings values back to fit, or throws OutOfMemory and loses nothing.
  void resize_host(Link& link, size_t capacity);
  HostTier& host() { return host_; }
  // Places an absent value that is on the host, and starts to fill it.
  void fetch(Value* value);
  // The same, ahead of need: false, with nothing evicted, if there is no room.
  bool try_to_fetch(Value* value, size_t hint);
  void offload_all();
  void settle_all();
  bool try_to_run_on_host(const Call& call);
  void note_use(Value* value);
  void prepare_write(Value* value);
  // Starts the copies that the coming ops will need. It may evict and move, but never fails for want of memory.
  void look_ahead();
  // The bytes that it keeps fetched ahead.
  size_t window_bytes() const;

  // While a value is anchored, it is neither moved nor evicted. These pass over a value that has no block.
  void anchor(Value* value);
  void unanchor(Value* value);
  // Moves the value up among the lasting ones if there is room there. An anchor does the least harm at the top.
  void move_to_lasting(Value* value);
  // Anchors a resident value for work beside the device's own, such as a collective, until its loan ends. That calls
  // `join`, which makes all later work wait for the borrower. A loan whose anchor is in the way ends early.
  void lend(Value* value, std::function<void()> join);
  void end_loan(const Value* value);
  // False if there were none.
  bool end_loans();

  // Evicts and moves to fit, or throws OutOfMemory and loses nothing. An anchored block must lie wholly on one side of
  // the new end. Above it, the block leaves the arena with its bytes untouched, and its value is good only to release.
  void resize(size_t capacity);

  // Opens a hole of this size by moves, or else the largest that moves can.
  void join_holes(size_t bytes);
  // Returns the start of a hole of this size, or else of the largest. If need be, all blocks move up to open it.
  size_t vacate(size_t bytes);
  // Whether the live values alone have passed the budget. Until then a hole is opened by moves, as on a plain device.
  bool is_short() const { return is_short_; }
  void set_short(bool is_short) { is_short_ = is_short; }
  // On a plan, what is resident is there for a reason: a hole is opened by moves alone.
  // Fetches ahead leave `bytes` for its values.
  void set_on_plan(bool on_plan, size_t bytes = 0) {
    on_plan_ = on_plan;
    plan_bytes_ = bytes;
  }
  void set_score(EvictionScore score) { candidates_.set_score(std::move(score)); }

  double now_ns() const { return now_ns_; }
  void advance_clock(double ns) { now_ns_ += ns; }
  void touch(const Value* value) { claims_[*value].last_use_ns = now_ns_; }
  Claim& claim(const Value& value) { return claims_[value]; }

  // Makes the n-th placement from now throw OutOfMemory; 0 for none. Returns what was left of the last such count.
  uint64_t fail_placement(uint64_t n) { return std::exchange(placements_until_failure_, n); }
  // Whether the last attempt to make room was that one. Such a failure is never retried.
  bool failure_was_planted() const { return failure_was_planted_; }

  // The bytes that would be free with every value evicted, and as many sent to the host as it takes.
  size_t room() const { return std::min(candidates_.room() + (uses_host_ ? host_.room() : 0), arena_.capacity()); }
  size_t unevictable_bytes() const;
  bool is_irreplaceable(const Value& value) const { return candidates_.is_irreplaceable(value, room()); }
  std::vector<Value*> evictable_values() const { return candidates_.all(); }
  // Those that have a block, from the lowest address up.
  std::vector<const Value*> placed_values() const;
  const Arena& arena() const { return arena_; }
  Patience& patience() { return patience_; }
  Counters& counters() { return counters_; }
  const Counters& counters() const { return counters_; }
  // Plans are judged by differences in the overhead, so that goes on.
  void restart_counters() {
    counters_ = {
        .peak_bytes = arena_.used_bytes(), .overhead_ns = counters_.overhead_ns, .host_peak_bytes = host_.used_bytes()};
  }

  // What cannot be evicted, and why. `purpose` may be null.
  Shortage find_holders(const Value* purpose) const;
  [[noreturn]] void throw_out_of_memory(const std::string& problem, size_t requested, size_t budget) const;

 private:
  static Value* tenant(const Block* block) { return static_cast<Value*>(block->owner); }

  // A value that could leave the arena, and the price of that.
  struct Spill {
    uint32_t urgency;
    bool is_due;  // it is among those fetched ahead
    double score;
    double free_ns;  // for how long its room is expected to stay free
    Value* value;
    bool goes_to_host = true;

    // The lowest leaves first.
    std::tuple<uint32_t, bool, double> rank() const { return {urgency, is_due, score}; }
  };

  struct Loan {
    Value* value;
    std::function<void()> join;
  };

  bool evict_at_least(size_t bytes);
  void place_in_room(Value* value, size_t hint);
  // residency_host.cc
  void start_fetch(Value* value);
  void offload(Value* value);
  Spill price_of_spilling(Value* value) const;
  bool is_kept_for_a_rebuild(const Value& value) const;
  bool is_worth_sending(Value* value);
  Spill price_of_evicting(Value* value);
  std::vector<Spill> spills() const;
  bool free_with_host(size_t bytes, bool is_ahead);
  bool offload_the_irreplaceable(size_t bytes);
  bool offload_some_of(std::span<Value* const> values, size_t bytes);
  void open_hole_between_copies(size_t bytes);
  void fetch_ahead();
  void send_ahead();
  // residency_anchors.cc
  void force_hole(size_t bytes, const Value& purpose);
  std::vector<Value*> anchored_above(size_t capacity) const;
  void fit_below(size_t capacity);
  bool move_below(size_t capacity);
  bool empty_any_stretch(size_t bytes);
  bool empty_out(size_t begin, size_t end, size_t bytes);
  // residency_shortage.cc
  [[noreturn]] void throw_does_not_fit(size_t bytes, const Value& purpose) const;
  [[noreturn]] void throw_over_capacity(size_t capacity) const;
  std::string advice_on_the_host(const Shortage& shortage, size_t bytes, size_t capacity) const;

  double eviction_price(const Block& block, double ceiling) override;
  void evict(Block* block) override;
  void move(Block* block, Block* hole, size_t offset) override;

  Lineage& lineage_;
  const Observers& observers_;
  Memory& memory_;
  Arena arena_;
  Patience patience_;
  PerValue<Claim> claims_;
  Candidates candidates_;
  Counters counters_;
  bool is_short_ = false;
  bool on_plan_ = false;
  size_t plan_bytes_ = 0;
  double now_ns_ = 0;
  uint64_t placements_until_failure_ = 0;
  bool failure_was_planted_ = false;
  HostTier host_;
  Itinerary itinerary_;
  bool uses_host_ = false;
  size_t uses_due_ = 0;  // the first so many that the itinerary foresees have been fetched
  bool has_sending_to_do_ = false;
  std::vector<Loan> loans_;  // the oldest first
};

}  // namespace remat::internal
