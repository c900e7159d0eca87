#include <remat/runtime/account/op_ledger.h>

#include <algorithm>
#include <utility>

namespace remat::internal {

bool OpRecord::count_run(bool first_run, uint64_t epoch) {
  ++(first_run ? counts_.runs : counts_.recomputations);
  if (std::exchange(epoch_, epoch) != epoch) timers_left_ = std::max(timers_left_, kRetimings);
  if (timers_left_ == 0) return false;
  --timers_left_;
  return true;
}

void OpRecord::count_eviction(size_t bytes) {
  ++counts_.evictions;
  counts_.evicted_bytes += bytes;
}

void OpRecord::add_timing(double ns) {
  timings_[timing_count_++ % kTimings] = ns;
  const size_t count = std::min(timing_count_, kTimings);
  // A first launch can spend milliseconds loading its kernel, so alone it may lower the model's figure but not raise
  // it.
  if (count == 1) {
    cost_ns_ = std::min(cost_ns_, ns);
    return;
  }
  std::vector<double> sorted(timings_.begin(), timings_.begin() + static_cast<ptrdiff_t>(count));
  std::sort(sorted.begin(), sorted.end());
  cost_ns_ = sorted[(count - 1) / 2];
}

void OpRecord::add_to(std::map<std::string, OpStats>& totals) const {
  if (counts_.runs + counts_.recomputations + counts_.evictions == 0) return;
  OpStats& total = totals[name_];
  total.name = name_;
  total.runs += counts_.runs;
  total.compute_ns += static_cast<uint64_t>(cost_ns_ * static_cast<double>(counts_.runs));
  total.evictions += counts_.evictions;
  total.evicted_bytes += counts_.evicted_bytes;
  total.recomputations += counts_.recomputations;
  total.recompute_ns += static_cast<uint64_t>(cost_ns_ * static_cast<double>(counts_.recomputations));
}

std::shared_ptr<OpRecord> OpLedger::find(uint64_t signature) const {
  const auto found = records_.find(signature);
  return found == records_.end() ? nullptr : found->second;
}

std::shared_ptr<OpRecord> OpLedger::add(const char* name, uint64_t signature, double modelled_ns) {
  if (records_.size() >= retire_at_) {
    absl::erase_if(records_, [&](const auto& entry) {
      const bool unused = entry.second.use_count() == 1;
      if (unused) entry.second->add_to(retired_);
      return unused;
    });
    retire_at_ = std::max(kLargest, 2 * records_.size());
  }
  return records_[signature] = std::make_shared<OpRecord>(name, signature, modelled_ns);
}

std::vector<OpStats> OpLedger::totals() const {
  std::map<std::string, OpStats> by_name = retired_;
  for (const auto& [signature, record] : records_) record->add_to(by_name);
  std::vector<OpStats> totals;
  totals.reserve(by_name.size());
  for (const auto& [name, total] : by_name) totals.push_back(total);
  return totals;
}

void OpLedger::reset_counts() {
  retired_.clear();
  for (const auto& [signature, record] : records_) record->reset_counts();
}

}  // namespace remat::internal
