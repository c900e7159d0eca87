// The values without lineage, in the order in which they will be needed. The absent ones at the front are fetched, and
// the resident ones at the back make way for them. That is Belady's rule, which copies the fewest bytes.
//
// A value is needed at its next use in the history, or when a pending write that uses it is due, if that is sooner. One
// with neither is expected to stay idle for as long again as it has been.
//
// Nothing is sorted until the order is first asked for, so a program that fits pays nothing for it.
#pragma once

#include <absl/container/btree_set.h>

#include <remat/runtime/engine/candidates.h>
#include <remat/runtime/engine/host_tier.h>
#include <remat/runtime/engine/pending_writes.h>
#include <remat/runtime/engine/use_history.h>

namespace remat::internal {

class UseOrder {
 public:
  struct Item {
    Value* value;
    double idle_ns;  // from now until it is needed
    bool is_foreseen;
  };
  // Returns whether to go on. It must not move any value.
  using Visit = absl::FunctionRef<bool(const Item&)>;

  UseOrder(Lineage& lineage, const Arena& arena, const HostTier& host, const PerValue<Claim>& claims,
           const PendingWrites& pending, const double& now_ns)
      : lineage_(lineage),
        arena_(arena),
        host_(host),
        claims_(claims),
        pending_(pending),
        now_ns_(now_ns),
        history_(lineage),
        filings_(lineage.values(), true) {}

  enum class Use : uint8_t {
    kLasting,    // of a value that the program will keep
    kFirstRun,   // an op's young result is then taken for a temporary
    kPlanned,    // by a recomputation that will come again
    kUnplanned,  // by any other
  };
  void note_use(Value* value, Use use);
  // Call when a value has come or left, has gained or lost lineage, or a pending write has used it.
  void note_change(Value* value) {
    if (is_sorted_) file(value);
  }
  const UseHistory& history() const { return history_; }
  void note_work_on_host(const Value& value) { history_.excuse_last_use(value); }
  void note_pending_write() { is_sorted_ = false; }
  void forget(const Value& value);

  // Those whose use is foreseen, the soonest first.
  void visit_absent(Visit visit);
  // The latest first. Those that are too small to be worth a copy follow all others.
  void visit_resident(Visit visit);
  // Lower for a write that is needed sooner.
  UseHistory::Place due_of(const PendingWrite& write);
  // It rises whenever the absent ones change.
  uint64_t version() const { return version_; }

 private:
  using Place = UseHistory::Place;
  struct Key {
    bool is_large;
    double order;  // a place; or if none is foreseen, minus the time of the last use
    uint64_t id;
    Value* value;

    bool operator<(const Key& other) const {
      return std::tie(is_large, order, id) < std::tie(other.is_large, other.order, other.id);
    }
  };
  using List = absl::btree_set<Key>;
  struct Filing {
    List* list = nullptr;
    Key key{};
    uint64_t sorting = 0;              // the one that these hold for
    Place due = UseHistory::kUnknown;  // of its pending writes
  };

  Filing& filing_of(const Value& value);
  Place place_of(const Value& value);
  double foreseen_ns(const Key& key) const;
  void file(Value* value);
  void sort();

  const Lineage& lineage_;
  const Arena& arena_;
  const HostTier& host_;
  const PerValue<Claim>& claims_;
  const PendingWrites& pending_;
  const double& now_ns_;
  UseHistory history_;
  PerValue<Filing> filings_;
  List absent_;
  List foreseen_;  // this and the next are resident
  List unforeseen_;
  bool is_sorted_ = false;
  uint64_t sortings_ = 0;
  uint64_t version_ = 0;
};

}  // namespace remat::internal
