// What kernels did before: how long they took and what they allocated.
//
// When each batch has another length, most shapes are new. So kernels that differ only in their sizes form a *family*,
// and a kernel with new sizes starts from its family's measurements.
#pragma once

#include <remat/python/torch/arena/allocations.h>
#include <remat/runtime/account/op_ledger.h>

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <absl/container/node_hash_map.h>

#include <optional>

namespace remat::internal {

struct KernelFamily {
  Pattern pattern;                   // the latest member's
  double measured_per_modelled = 1;  // of its time
  std::shared_ptr<OpRecord> probe;   // the member whose timing comes next
  double probe_modelled_ns = 0;
  bool may_allocate = true;  // as the latest member did
};

struct KernelProfile {
  std::shared_ptr<OpRecord> record;
  KernelFamily* family;
  std::optional<Pattern> pattern{};
  // For one that may wait, by operand: whether the kernel itself raises the version that autograd checks.
  std::vector<bool> raises_version{};
};

class KernelProfiles {
 public:
  explicit KernelProfiles(OpLedger& ledger) : ledger_(ledger) {}

  // The pointer is valid until the next add().
  KernelProfile* find(uint64_t signature) {
    const auto found = profiles_.find(signature);
    return found == profiles_.end() ? nullptr : &found->second;
  }

  KernelProfile& add(const char* name, uint64_t signature, uint64_t family_signature, double modelled_ns) {
    if (profiles_.size() >= OpLedger::kLargest) profiles_.clear();
    KernelFamily& family = families_[family_signature];
    if (family.probe && family.probe->is_timed()) {
      family.measured_per_modelled = std::exchange(family.probe, nullptr)->cost_ns() / family.probe_modelled_ns;
    }
    std::shared_ptr<OpRecord> record = ledger_.find(signature);
    if (!record) record = ledger_.add(name, signature, modelled_ns * family.measured_per_modelled);
    if (!family.probe) {
      family.probe = record;
      family.probe_modelled_ns = modelled_ns;
    }
    return profiles_[signature] = {std::move(record), &family};
  }

  // Kernels whose library found no room for its usual algorithm. It remembers the other one, but only on that thread.
  absl::flat_hash_set<uint64_t> with_another_algorithm;

 private:
  OpLedger& ledger_;
  absl::flat_hash_map<uint64_t, KernelProfile> profiles_;
  absl::node_hash_map<uint64_t, KernelFamily> families_;
};

}  // namespace remat::internal
