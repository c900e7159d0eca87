#include <remat/runtime/planning/trips.h>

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
std::vector<Trip> candidates(const Dataflow& flow, const Schedule& schedule, const std::vector<double>& starts,
                             LinkSpeed link) {
  const auto wait_ns = [&](const Trip& trip) { return starts[trip.read_at] - starts[trip.away_from]; };
  std::vector<Trip> all;
  for (uint32_t value = 0; value < flow.values.size(); ++value) {
    const Dataflow::Value& facts = flow.values[value];
    const double copy_ns = link.copy_ns(static_cast<size_t>(facts.bytes));
    if (facts.bytes == 0 || copy_ns < 2 * link.latency_ns) continue;
    const Recomputation end = schedule.end_of_instance(value, {facts.producer, facts.producer});
    Trip longest{value, facts.producer + 1, 0, facts.producer + 1};
    uint32_t idle_from = facts.producer + 1;
    for (const Recomputation use : schedule.uses_of(value)) {
      if (use > end) break;
      const Trip trip{value, idle_from, 0, std::min(use.stage, facts.lost_lineage_at)};
      if (wait_ns(trip) > wait_ns(longest)) longest = trip;
      idle_from = use.stage + 1;
    }
    if (wait_ns(longest) > copy_ns) all.push_back(longest);
  }
  std::stable_sort(all.begin(), all.end(), [&](const Trip& a, const Trip& b) { return wait_ns(a) > wait_ns(b); });
  all.resize(std::min(all.size(), kMostCandidates));
  return all;
}

// Puts the trips' copies on the link, which settles when each leaves and comes back. False if one would never be away.
bool set_times(std::vector<Trip>& trips, const Dataflow& flow, const std::vector<double>& starts, LinkSpeed link) {
  const auto copy_ns = [&](const Trip& trip) {
    return kSlack * link.copy_ns(static_cast<size_t>(flow.values[trip.value].bytes));
  };
  const auto first_stage_from = [&](double ns) {
    return static_cast<uint32_t>(std::lower_bound(starts.begin(), starts.end(), ns) - starts.begin());
  };
  std::sort(trips.begin(), trips.end(), [](const Trip& a, const Trip& b) { return a.value < b.value; });
  double ns = 0;
  for (Trip& trip : trips) {
    ns = std::max(ns, starts[flow.values[trip.value].producer + 1]) + copy_ns(trip);
    trip.away_from = std::max(trip.away_from, first_stage_from(ns));
  }
  std::stable_sort(trips.begin(), trips.end(), [](const Trip& a, const Trip& b) { return a.read_at < b.read_at; });
  ns = starts.back();
  for (auto trip = trips.rbegin(); trip != trips.rend(); ++trip) {
    ns = std::min(ns, starts[trip->read_at]) - copy_ns(*trip);
    if (first_stage_from(ns) <= trip->away_from + 1) return false;
    trip->back_at = first_stage_from(ns) - 1;
  }
  return true;
}

// The bytes above the limit, summed over the stages.
int64_t excess(const std::vector<size_t>& levels, const std::vector<Trip>& trips, const Dataflow& flow, int64_t limit) {
  std::vector<int64_t> leaving(levels.size());
  for (const Trip& trip : trips) {
    leaving[trip.away_from] += flow.values[trip.value].bytes;
    leaving[trip.back_at] -= flow.values[trip.value].bytes;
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
  const std::vector<size_t> levels = Layout(flow, {}).coming_bytes(0);
  const auto peak = std::max_element(levels.begin(), levels.end()) - levels.begin();
  const double sent = start_times(flow, {})[static_cast<size_t>(peak)] / (kSlack * host.link.ns_per_byte);
  return static_cast<int64_t>(std::min(sent, static_cast<double>(host.bytes)));
}

std::vector<Trip> choose_trips(const Dataflow& flow, const Layout& layout, int64_t limit, const Step::Host& host,
                               const std::stop_token& stop) {
  const std::vector<double> starts = start_times(flow, layout.schedule().recomputations());
  const std::vector<size_t> levels = layout.coming_bytes(0);
  std::vector<Trip> best;
  int64_t least_excess = excess(levels, best, flow, limit);
  size_t host_room = host.bytes;
  for (const Trip& candidate : candidates(flow, layout.schedule(), starts, host.link)) {
    if (least_excess == 0 || stop.stop_requested()) break;
    const auto bytes = static_cast<size_t>(flow.values[candidate.value].bytes);
    if (bytes > host_room) continue;
    std::vector<Trip> trips = best;
    trips.push_back(candidate);
    if (!set_times(trips, flow, starts, host.link)) continue;
    const int64_t new_excess = excess(levels, trips, flow, limit);
    if (new_excess >= least_excess) continue;
    best = std::move(trips);
    least_excess = new_excess;
    host_room -= bytes;
  }
  return best;
}

}  // namespace remat::internal
