#include <remat/runtime/planning/offloads.h>

#include <algorithm>
#include <numeric>

namespace remat::internal {
namespace {

// Copies are given this much more time than they need, since later recomputations differ and real times vary.
constexpr double kSlack = 1.05;
constexpr size_t kMostCandidates = 4096;

// When each stage starts, and last when the step ends.
std::vector<double> start_times(const Dataflow& flow, std::span<const Recomputation> recomputations) {
  std::vector<double> starts(flow.ops.size() + 1);
  for (size_t op = 0; op < flow.ops.size(); ++op) starts[op + 1] = flow.ops[op].cost_ns;
  for (const Recomputation run : recomputations) starts[run.stage + 1] += flow.ops[run.op].cost_ns;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  return starts;
}

// For each value that could go, its longest wait between two uses before it is recomputed. The longest come first.
std::vector<Offload> candidates(const Dataflow& flow, const Schedule& schedule, const std::vector<double>& starts,
                                LinkSpeed link) {
  const auto wait_ns = [&](const Offload& offload) { return starts[offload.read_at] - starts[offload.away_from]; };
  std::vector<Offload> all;
  for (uint32_t value = 0; value < flow.values.size(); ++value) {
    const Dataflow::Value& facts = flow.values[value];
    const double copy_ns = link.copy_ns(static_cast<size_t>(facts.bytes));
    if (facts.bytes == 0 || copy_ns < 2 * link.latency_ns) continue;
    const Recomputation end = schedule.end_of_instance(value, {facts.producer, facts.producer});
    Offload longest{value, facts.producer + 1, 0, facts.producer + 1};
    uint32_t idle_from = facts.producer + 1;
    for (const Recomputation use : schedule.uses_of(value)) {
      if (use > end) break;
      const Offload offload{value, idle_from, 0, std::min(use.stage, facts.lost_lineage_at)};
      if (wait_ns(offload) > wait_ns(longest)) longest = offload;
      idle_from = use.stage + 1;
    }
    if (wait_ns(longest) > copy_ns) all.push_back(longest);
  }
  std::stable_sort(all.begin(), all.end(), [&](const Offload& a, const Offload& b) { return wait_ns(a) > wait_ns(b); });
  all.resize(std::min(all.size(), kMostCandidates));
  return all;
}

// Puts the offloads' copies on the link, which settles when each leaves and comes back. False if one would never be
// away.
bool set_times(std::vector<Offload>& offloads, const Dataflow& flow, const std::vector<double>& starts,
               LinkSpeed link) {
  const auto copy_ns = [&](const Offload& offload) {
    return kSlack * link.copy_ns(static_cast<size_t>(flow.values[offload.value].bytes));
  };
  const auto first_stage_from = [&](double ns) {
    return static_cast<uint32_t>(std::lower_bound(starts.begin(), starts.end(), ns) - starts.begin());
  };
  std::sort(offloads.begin(), offloads.end(), [](const Offload& a, const Offload& b) { return a.value < b.value; });
  double ns = 0;
  for (Offload& offload : offloads) {
    ns = std::max(ns, starts[flow.values[offload.value].producer + 1]) + copy_ns(offload);
    offload.away_from = std::max(offload.away_from, first_stage_from(ns));
  }
  std::stable_sort(offloads.begin(), offloads.end(),
                   [](const Offload& a, const Offload& b) { return a.read_at < b.read_at; });
  ns = starts.back();
  for (auto offload = offloads.rbegin(); offload != offloads.rend(); ++offload) {
    ns = std::min(ns, starts[offload->read_at]) - copy_ns(*offload);
    if (first_stage_from(ns) <= offload->away_from + 1) return false;
    offload->back_at = first_stage_from(ns) - 1;
  }
  return true;
}

// The bytes above the limit, summed over the stages.
int64_t excess(const std::vector<size_t>& levels, const std::vector<Offload>& offloads, const Dataflow& flow,
               int64_t limit) {
  std::vector<int64_t> leaving(levels.size());
  for (const Offload& offload : offloads) {
    leaving[offload.away_from] += flow.values[offload.value].bytes;
    leaving[offload.back_at] -= flow.values[offload.value].bytes;
  }
  int64_t away = 0;
  int64_t total = 0;
  for (size_t stage = 0; stage < levels.size(); ++stage) {
    away += leaving[stage];
    total += std::max<int64_t>(static_cast<int64_t>(levels[stage]) - away - limit, 0);
  }
  return total;
}

}  // namespace

int64_t most_bytes_away(const Dataflow& flow, const Step::Host& host) {
  const std::vector<size_t> levels = Layout(flow, {}).levels();
  const auto peak = std::max_element(levels.begin(), levels.end()) - levels.begin();
  const double sent = start_times(flow, {})[static_cast<size_t>(peak)] / (kSlack * host.link.ns_per_byte);
  return static_cast<int64_t>(std::min(sent, static_cast<double>(host.bytes)));
}

std::vector<Offload> choose_offloads(const Dataflow& flow, const Layout& layout, int64_t limit, const Step::Host& host,
                                     const std::stop_token& stop) {
  const std::vector<double> starts = start_times(flow, layout.schedule().recomputations());
  const std::vector<size_t> levels = layout.levels();
  std::vector<Offload> best;
  int64_t least_excess = excess(levels, best, flow, limit);
  size_t host_room = host.bytes;
  for (const Offload& candidate : candidates(flow, layout.schedule(), starts, host.link)) {
    if (least_excess == 0 || stop.stop_requested()) break;
    const auto bytes = static_cast<size_t>(flow.values[candidate.value].bytes);
    if (bytes > host_room) continue;
    std::vector<Offload> offloads = best;
    offloads.push_back(candidate);
    if (!set_times(offloads, flow, starts, host.link)) continue;
    const int64_t new_excess = excess(levels, offloads, flow, limit);
    if (new_excess >= least_excess) continue;
    best = std::move(offloads);
    least_excess = new_excess;
    host_room -= bytes;
  }
  return best;
}

}  // namespace remat::internal
