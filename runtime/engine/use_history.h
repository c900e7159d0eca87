// Foresees the uses of values without lineage, from the order of their past ones.
//
// Training reads its weights, gradients and optimizer state in the same order at each step. So all uses go in a log,
// and a cursor follows the same place in the last round:
//
//     log    a b c c' b' a' | a b          what follows the cursor is what comes next: c, c', b', ...
//                ^ cursor       ^ now
//
// When a use is not the expected one, the cursor jumps to where the latest uses match best. That needs no notion of a
// step, so accumulation, evaluation, generation and the update are all just stretches that recur.
//
// A plan's recomputations are in the log too, but they look like a forward pass, so they never make the cursor jump.
//
// A gradient is a new value at each step. So the log holds *roles*, and a new value takes over an expected role whose
// last holder is gone. A wrong guess only costs time.
#pragma once

#include <remat/runtime/engine/lineage.h>

#include <deque>
#include <memory>

namespace remat::internal {

class UseHistory {
 public:
  // A position in the log. Later uses have higher ones.
  using Place = uint64_t;
  static constexpr Place kUnknown = UINT64_MAX;

  explicit UseHistory(Lineage& lineage) : lineage_(lineage), roles_(lineage.values(), true) {}

  void add(Value* value, double now_ns, bool is_recomputation);
  void forget(const Value& value);
  // The value's latest use has gone to the host's processor, so the next one like it needs no fetch.
  void excuse_last_use(const Value& value);
  bool knows(const Value& value) const { return roles_[value] != nullptr; }

  // The use that should come next; kUnknown while the cursor is lost.
  Place cursor() const { return cursor_ >= first_ && cursor_ < end() ? cursor_ : kUnknown; }
  Place next_use(const Value& value) const;
  // Whether it will be used before the next use that is like its latest.
  bool is_used_in_between(const Value& value) const {
    return next_use(value) != kUnknown && next_use(value) < roles_[value]->uses.back();
  }
  // These take a place in the log. A role that has no holder gives null.
  Value* value_at(Place place) const { return at(place).role->holder; }
  // The kernels' time from the cursor to there.
  double ns_until(Place place) const { return place <= cursor_ ? 0 : at(place).when_ns - at(cursor_).when_ns; }

 private:
  struct Role {
    Value* holder;
    size_t bytes;
    std::vector<Place> uses{};  // those in the log, in order
  };
  struct Entry {
    std::shared_ptr<Role> role;
    double when_ns;
    uint64_t next_id;  // values with a lower one existed by then
    bool is_recomputation;
    bool was_on_host = false;
  };

  Place end() const { return first_ + log_.size(); }
  const Entry& at(Place place) const { return log_[place - first_]; }
  std::shared_ptr<Role> role_for(Value* value);
  Place first_use_from_cursor(const Role& role, bool on_device) const;
  void follow(const Role& role, bool may_jump);
  size_t matching_uses(Place place) const;

  const Lineage& lineage_;
  PerValue<std::shared_ptr<Role>> roles_;
  std::deque<Entry> log_;
  Place first_ = 1;   // of the log's oldest entry
  Place cursor_ = 0;  // before the log while it is lost
};

}  // namespace remat::internal
