#include <remat/runtime/engine/host_share.h>

#include <absl/container/flat_hash_set.h>

#include <algorithm>

namespace remat::internal {
namespace {

using Entry = PendingWrites::Entry;

size_t bytes_of(const PendingWrite& write, bool resident) {
  size_t bytes = 0;
  for (const std::span<Value* const> operands : write.operands()) {
    for (const Value* value : operands) bytes += value->resident == resident ? value->bytes : 0;
  }
  return bytes;
}

// What the writes on the device need of the link. A value counts once, however many of them use it.
class Traffic {
 public:
  void add(const PendingWrite& write) {
    for (const std::span<Value* const> operands : write.operands()) {
      for (const Value* value : operands) {
        if (used_.insert(value).second && !value->resident) fetched_ += value->bytes;
      }
    }
    for (const Value* value : write.state) {
      if (value->is_held() && written_.insert(value).second) sent_ += value->bytes;
    }
  }

  void give_to_host(const PendingWrite& write, const UseHistory& history) {
    for (const Value* value : write.state) {
      if (written_.erase(value) == 0) continue;
      sent_ -= value->bytes;
      if (history.is_used_in_between(*value)) fetched_ += value->bytes;  // a weight is fetched wherever it is updated
    }
    for (const std::span<Value* const> operands : write.operands()) {
      for (const Value* value : operands) {
        if (used_.erase(value) > 0) value->resident ? sent_ += value->bytes : fetched_ -= value->bytes;
      }
    }
  }

  bool uses(const Value* value) const { return used_.contains(value); }
  double time_ns(const HostTier& host) const {
    return std::max(host.time_ns(Lane::kToDevice, fetched_), host.time_ns(Lane::kToHost, sent_));
  }

 private:
  absl::flat_hash_set<const Value*> used_;
  absl::flat_hash_set<const Value*> written_;
  size_t fetched_ = 0;
  size_t sent_ = 0;
};

}  // namespace

std::vector<Entry> choose_host_share(Residency& residency) {
  Traffic traffic;
  std::vector<std::pair<UseHistory::Place, Entry>> candidates;
  for (auto entry = residency.pending.all().end(); entry != residency.pending.all().begin();) {
    if ((--entry)->recipe == nullptr) continue;
    // If a later write uses its state, the choice is that one's.
    const bool is_last = std::ranges::none_of(entry->state, [&](const Value* value) { return traffic.uses(value); });
    if (entry->may_run_on_host && is_last && bytes_of(*entry, false) > bytes_of(*entry, true))
      candidates.emplace_back(residency.order.due_of(*entry), entry);
    traffic.add(*entry);
  }
  std::ranges::stable_sort(candidates, std::greater(), [](const auto& each) { return each.first; });

  const HostTier& host = residency.host;
  double host_ns = host.backlog_ns(Lane::kOnHost);
  absl::flat_hash_set<const PendingWrite*> taken;
  std::vector<Entry> share;
  for (const auto& [due, last] : candidates) {
    std::vector<Entry> writes = residency.pending.up_to(last);
    std::erase_if(writes, [&](Entry entry) { return entry->recipe == nullptr || taken.contains(&*entry); });
    if (!std::ranges::all_of(writes, [](Entry entry) { return entry->may_run_on_host; })) continue;
    for (const Entry entry : writes)
      host_ns += host.time_ns(Lane::kOnHost, bytes_of(*entry, false) + bytes_of(*entry, true));
    if (host_ns > traffic.time_ns(host)) break;
    for (const Entry entry : writes) {
      traffic.give_to_host(*entry, residency.order.history());
      taken.insert(&*entry);
    }
    share.push_back(last);
  }
  std::ranges::reverse(share);
  return share;
}

bool try_to_run_on_host(Residency& residency, PendingWrite& write) {
  HostTier& host = residency.host;
  const auto is_pinned = [&](const Value* value) { return residency.claims[*value].pins > 0; };
  if (std::ranges::any_of(write.state, is_pinned) || std::ranges::any_of(write.inputs, is_pinned)) return false;
  // With this much free, no send drops the spare copy of another operand.
  if (host.used_bytes() + bytes_of(write, true) > host.budget()) return false;
  for (Value* value : write.state) {
    if (value->resident) residency.offload(value);
  }
  for (Value* value : write.inputs) {
    if (!value->on_host) host.send(value);
  }
  if (!std::ranges::all_of(write.inputs, &Value::on_host)) return false;  // one gave way to open a hole
  host.run(write.recipe->task, write.inputs, write.state);
  for (const std::span<Value* const> operands : write.operands()) {
    for (const Value* value : operands) residency.order.note_work_on_host(*value);
  }
  return true;
}

}  // namespace remat::internal
