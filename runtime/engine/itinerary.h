// Foresees the uses of values without lineage, from the order of their past ones.
//
// Training reads its weights, gradients and optimizer state in the same order at each step. So all uses go in a log,
// and a cursor follows the same place in the last round:
//
//     log    a b c c' b' a' | a b          what follows the cursor is what comes next: c, c', b', ...
//                ^ cursor       ^ now
//
// When a use is not the expected one, the cursor jumps to where the latest uses match best. That needs no notion of a
// step, so accumulation, evaluation and the update are all just stretches that recur.
//
// A gradient is a new value at each step. So the log holds *roles*, and a new value takes over an expected role whose
// last holder is gone. A wrong guess only costs time.
#pragma once

#include <remat/runtime/engine/lineage.h>

#include <deque>
#include <memory>
#include <optional>

namespace remat::internal {

class Itinerary {
 public:
  explicit Itinerary(Lineage& lineage) : roles_(lineage.values()) {}

  // A use that may run on the host is not worth a fetch ahead, since that would bind it to the device.
  void note_use(Value* value, double now_ns, bool may_be_on_host);
  void forget(const Value& value);

  // The uses that it foresees are numbered from 0. One whose role has no holder gives null.
  size_t foreseen() const { return cursor_ >= first_ ? end() - cursor_ : 0; }
  Value* value_at(size_t ahead) const { return at(cursor_ + ahead).role->holder; }
  bool may_be_on_host(size_t ahead) const { return at(cursor_ + ahead).may_be_on_host; }
  struct NextUse {
    size_t ahead;
    double in_ns;
  };
  std::optional<NextUse> next_use(const Value& value) const;

 private:
  struct Role {
    Value* holder;
    size_t bytes;
    std::vector<uint64_t> uses{};  // the latest places in the log, in order
  };
  struct Entry {
    std::shared_ptr<Role> role;
    double when_ns;
    bool may_be_on_host;
  };

  uint64_t end() const { return first_ + log_.size(); }
  const Entry& at(uint64_t place) const { return log_[place - first_]; }
  std::shared_ptr<Role> role_for(Value* value);
  void follow(const Role& role);
  size_t matching_uses(uint64_t place) const;

  PerValue<std::shared_ptr<Role>> roles_;
  std::deque<Entry> log_;
  uint64_t first_ = 1;   // the place of the log's oldest entry
  uint64_t cursor_ = 0;  // before the log while it is lost
};

}  // namespace remat::internal
