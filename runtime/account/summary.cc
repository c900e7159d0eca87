#include <remat/runtime/account/summary.h>

#include <algorithm>

namespace remat::internal {

Stats summarize(Engine& engine, const Labels& labels, const std::string& policy, std::vector<OpStats> ops) {
  std::sort(ops.begin(), ops.end(), [](const OpStats& a, const OpStats& b) {
    return std::tie(b.recompute_ns, b.compute_ns, a.name) < std::tie(a.recompute_ns, a.compute_ns, b.name);
  });
  const Counters& counters = engine.counters();
  Stats stats;
  stats.policy = policy;
  stats.budget_bytes = engine.arena().capacity();
  stats.peak_bytes = counters.peak_bytes;
  stats.resident_bytes = engine.arena().used_bytes();
  stats.unevictable_bytes = engine.residency().unevictable_bytes();
  stats.unevictable = labels.by_reason(engine.residency().placed_values());
  stats.evictions = counters.evictions;
  stats.evicted_bytes = counters.evicted_bytes;
  stats.recomputations = counters.recomputations;
  stats.moves = counters.moves;
  stats.moved_bytes = counters.moved_bytes;
  stats.preserved_bytes = counters.preserved_bytes;
  stats.set_aside_bytes = engine.bytes_set_aside();
  stats.host_bytes = engine.residency().host().used_bytes();
  stats.host_peak_bytes = counters.host_peak_bytes;
  stats.offloads = counters.offloads;
  stats.offloaded_bytes = counters.offloaded_bytes;
  stats.reloaded_bytes = counters.reloaded_bytes;
  stats.updated_on_host_bytes = counters.updated_on_host_bytes;
  stats.stall_ns = static_cast<uint64_t>(counters.stall_ns);
  stats.lineage_ops = engine.lineage().recipe_count();
  stats.planned_ops = counters.planned_stages;
  for (const OpStats& op : ops) {
    stats.compute_ns += op.compute_ns;
    stats.recompute_ns += op.recompute_ns;
  }
  stats.ops = std::move(ops);
  return stats;
}

void add_distinct_note(std::vector<std::string>& notes, std::string note) {
  constexpr size_t kMostNotes = 64;
  const bool is_new = std::find(notes.begin(), notes.end(), note) == notes.end();
  if (is_new && notes.size() < kMostNotes) notes.push_back(std::move(note));
}

}  // namespace remat::internal
