// What kernels did before: how long they took and what they allocated.
//
// When each batch has another length, most shapes are new. So kernels that differ only in their sizes form a *family*,
// and a newcomer starts from what its family knows.
#pragma once

#include <remat/python/torch/arena/allocations.h>
#include <remat/runtime/account/op_ledger.h>

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <absl/container/node_hash_map.h>

#include <optional>

namespace remat::internal {

struct Family {
  Pattern pattern;                   // the latest member's
  double measured_per_modelled = 1;  // of its time
  std::shared_ptr<OpRecord> probe;   // the member whose timing comes next
  double probe_modelled_ns = 0;
  bool may_allocate = true;  // as the latest member did
};

struct Habit {
  std::shared_ptr<OpRecord> record;
  Family* family;
  std::optional<Pattern> pattern{};
};

class Habits {
 public:
  explicit Habits(OpLedger& ledger) : ledger_(ledger) {}

  // A result holds until the next add().
  Habit* find(uint64_t signature) {
    const auto found = habits_.find(signature);
    return found == habits_.end() ? nullptr : &found->second;
  }

  Habit& add(const char* name, uint64_t signature, uint64_t family_signature, double modelled_ns) {
    if (habits_.size() >= OpLedger::kLargest) habits_.clear();
    Family& family = families_[family_signature];
    if (family.probe && family.probe->is_timed()) {
      family.measured_per_modelled = std::exchange(family.probe, nullptr)->cost_ns() / family.probe_modelled_ns;
    }
    std::shared_ptr<OpRecord> record = ledger_.find(signature);
    if (!record) record = ledger_.add(name, signature, modelled_ns * family.measured_per_modelled);
    if (!family.probe) {
      family.probe = record;
      family.probe_modelled_ns = modelled_ns;
    }
    return habits_[signature] = {std::move(record), &family};
  }

  // Kernels whose library found no room for its usual algorithm. It remembers the other one, but only on that thread.
  absl::flat_hash_set<uint64_t> with_another_algorithm;

 private:
  OpLedger& ledger_;
  absl::flat_hash_map<uint64_t, Habit> habits_;
  absl::node_hash_map<uint64_t, Family> families_;
};

}  // namespace remat::internal
