#include <remat/runtime/engine/pending_writes.h>

#include <absl/container/flat_hash_set.h>

#include <algorithm>

namespace remat::internal {

void PendingWrites::add(PendingWrite write) {
  const PendingWrite& added = writes_.emplace_back(std::move(write));
  for (const Value* value : added.inputs) ++uses_[*value].reads;
  for (const Value* value : added.state) ++uses_[*value].writes;
}

PendingWrite PendingWrites::take(Entry entry) {
  PendingWrite taken = std::move(*entry);
  writes_.erase(entry);
  for (const Value* value : taken.inputs) --uses_[*value].reads;
  for (const Value* value : taken.state) --uses_[*value].writes;
  return taken;
}

// Goes back from the newest, since each one that must run brings its own operands into the question.
std::vector<PendingWrites::Entry> PendingWrites::before(std::span<Value* const> read, std::span<Value* const> written) {
  std::vector<Entry> found;
  if (std::ranges::none_of(read, [&](const Value* value) { return uses_[*value].writes > 0; }) &&
      std::ranges::none_of(written, [&](const Value* value) { return uses_[*value].any(); }))
    return found;
  absl::flat_hash_set<const Value*> used(read.begin(), read.end());
  absl::flat_hash_set<const Value*> changed(written.begin(), written.end());
  for (auto entry = writes_.end(); entry != writes_.begin();) {
    --entry;
    const auto is_changed = [&](const Value* value) { return changed.contains(value); };
    const auto is_touched = [&](const Value* value) { return used.contains(value) || changed.contains(value); };
    if (std::ranges::none_of(entry->state, is_touched) && std::ranges::none_of(entry->inputs, is_changed)) continue;
    used.insert(entry->inputs.begin(), entry->inputs.end());
    changed.insert(entry->state.begin(), entry->state.end());
    found.push_back(entry);
  }
  std::ranges::reverse(found);
  return found;
}

bool PendingWrites::is_independent(const PendingWrite& write) const {
  const auto is_its_own = [&](const Value* value) { return uses_[*value].reads + uses_[*value].writes == 1; };
  return std::ranges::all_of(write.state, is_its_own) &&
         std::ranges::none_of(write.inputs, [&](const Value* value) { return uses_[*value].writes > 0; });
}

}  // namespace remat::internal
