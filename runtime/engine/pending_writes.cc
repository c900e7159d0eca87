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

std::vector<PendingWrites::Entry> PendingWrites::before(std::span<Value* const> read, std::span<Value* const> written) {
  const bool follows_any = std::ranges::any_of(read, [&](const Value* value) { return uses_[*value].writes > 0; }) ||
                           std::ranges::any_of(written, [&](const Value* value) { return uses_[*value].any(); });
  return follows_any ? before(writes_.end(), read, written) : std::vector<Entry>();
}

std::vector<PendingWrites::Entry> PendingWrites::up_to(Entry entry) {
  std::vector<Entry> found = before(entry, entry->inputs, entry->state);
  found.push_back(entry);
  return found;
}

// Goes back from the newest, since each one that must run brings its own operands into the question.
std::vector<PendingWrites::Entry> PendingWrites::before(Entry end, std::span<Value* const> read,
                                                        std::span<Value* const> written) {
  std::vector<Entry> found;
  absl::flat_hash_set<const Value*> used(read.begin(), read.end());
  absl::flat_hash_set<const Value*> changed(written.begin(), written.end());
  for (auto entry = end; entry != writes_.begin();) {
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

}  // namespace remat::internal
