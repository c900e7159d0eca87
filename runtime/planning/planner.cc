// Chooses recomputations for a limit, then places the blocks. Blocks that do not pack are placed by moving others, so
// a lower limit can be the faster one: several are tried.
#include <remat/runtime/planning/planner.h>

#include <remat/allocator/score.h>
#include <remat/base/error.h>
#include <remat/runtime/planning/annealer.h>
#include <remat/runtime/planning/autopilot.h>
#include <remat/runtime/planning/online_schedule.h>
#include <remat/runtime/planning/packer.h>
#include <remat/runtime/planning/player.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

namespace remat::internal {
namespace {

constexpr double kMostWork = 4e9;
constexpr double kWorkPerOp = 1e7;
constexpr double kShortSearch = 0.055;  // of all the work
constexpr int kRounds = 5;
constexpr int kRungs = 5;
constexpr uint64_t kWorkOfALongSearch = 8;  // in short ones
constexpr double kRungRatio = 1.025;

// A schedule's runs in order, with the blocks that they need.
class Layout {
 public:
  Layout(const Dataflow& flow, const std::vector<Recomputation>& recomputations)
      : flow_(flow), schedule_(flow), runs_(recomputations), interval_of_(flow.values.size()) {
    for (const Recomputation& run : recomputations) schedule_.add(run);
    for (uint32_t op = 0; op < flow.ops.size(); ++op) runs_.push_back({op, op});
    std::sort(runs_.begin(), runs_.end());
    planned_.resize(runs_.size() + 1);
    for (uint32_t index = 0; index < runs_.size(); ++index) describe(index);
  }

  const std::vector<Interval>& intervals() const { return intervals_; }

  // By stage, the most bytes at once from its start until `ahead_ns` after its end.
  std::vector<size_t> coming_bytes(double ahead_ns) const {
    std::vector<int64_t> levels(runs_.size() + 1);
    for (const Interval& interval : intervals_) {
      levels[interval.first] += interval.bytes;
      levels[interval.last + 1] -= interval.bytes;
    }
    std::partial_sum(levels.begin(), levels.end(), levels.begin());
    std::vector<size_t> coming(flow_.ops.size());
    std::multiset<int64_t> in_sight;
    double sight_ns = 0;
    for (size_t run = 0, end = 0; run < runs_.size(); ++run) {
      for (; end < runs_.size() && (end == run || sight_ns < ahead_ns); ++end) {
        in_sight.insert(levels[end]);
        sight_ns += flow_.ops[runs_[end].op].cost_ns;
      }
      coming[runs_[run].stage] = std::max(coming[runs_[run].stage], static_cast<size_t>(*in_sight.rbegin()));
      in_sight.erase(in_sight.find(levels[run]));
      sight_ns -= flow_.ops[runs_[run].op].cost_ns;
    }
    return coming;
  }

  Plan to_plan(const Packing& packing, size_t room) const {
    std::vector<Plan::Run> planned = planned_;
    for (const Request& request : requests_) {
      const int64_t offset = packing.offsets[request.interval];
      planned[request.run].offsets[request.slot] =
          offset == Packing::kUnplaced ? PlacementHint::kAnywhere : static_cast<size_t>(offset);
    }
    Plan plan{.stages = std::vector<std::vector<Plan::Run>>(flow_.ops.size()),
              .room = room,
              .height = room - flow_.reserve_bytes};
    for (size_t index = 0; index < runs_.size(); ++index)
      plan.stages[runs_[index].stage].push_back(std::move(planned[index]));
    return plan;
  }

 private:
  struct Request {
    uint32_t run;
    size_t slot;
    size_t interval;
  };

  size_t request(uint32_t run, size_t slot, int64_t bytes) {
    intervals_.push_back({run, run, bytes});
    requests_.push_back({run, slot, intervals_.size() - 1});
    return intervals_.size() - 1;
  }

  void describe(uint32_t index) {
    const Recomputation run = runs_[index];
    const Dataflow::Op& op = flow_.ops[run.op];
    Plan::Run& planned = planned_[index];
    planned.first_output = op.event->first_output;
    planned.output_count = op.event->output_count;
    planned.offsets.assign(planned.output_count + 1, PlacementHint::kWithLasting);
    for (const uint32_t value : op.outputs) {
      const size_t slot = value - planned.first_output;
      const bool in_place = slot == 0 && schedule_.is_in_place(run);
      if (in_place) planned.offsets[0] = PlacementHint::kInPlace;
      interval_of_[value] = in_place ? interval_of_[op.overwritten] : request(index, slot, flow_.values[value].bytes);
      const auto end = std::lower_bound(runs_.begin(), runs_.end(), schedule_.end_of_instance(value, run));
      intervals_[interval_of_[value]].last = static_cast<uint32_t>(end - runs_.begin());
      planned_[intervals_[interval_of_[value]].last + 1].drops.push_back(value);
    }
    if (op.workspace_bytes > 0) request(index, planned.output_count, op.workspace_bytes);
  }

  const Dataflow& flow_;
  Schedule schedule_;
  std::vector<Recomputation> runs_;
  std::vector<Plan::Run> planned_;
  std::vector<size_t> interval_of_;  // each value's latest instance
  std::vector<Interval> intervals_;
  std::vector<Request> requests_;
};

std::optional<double> overhead_when_followed(const Step& step, const Plan& plan) {
  Memory memory;
  Engine engine(memory, plan.room);
  engine.set_depth_limit(UINT32_MAX);  // the step says where lineage ends
  Autopilot autopilot(engine);
  autopilot.impose(std::make_shared<Plan>(plan));
  Player player(engine, step);
  try {
    for (size_t event = 0; event < step.events.size(); ++event) player.play(event);
  } catch (const OutOfMemory&) {
    return std::nullopt;
  }
  return engine.counters().overhead_ns;
}

// Near the smallest budget, searches end far apart, so several short ones compete. One starts from what the score does,
// and finds a schedule where the others may not. The rest start from nothing, on the rungs of a fixed ladder just under
// `space`: a slightly larger budget then repeats the same searches, and shares their luck.
// If even the highest rung finds nothing, the step is too long or the room too tight for short searches. The first then
// gets all the work, with no heat, which would undo more than that work can mend.
std::vector<Recomputation> best_start(const Dataflow& flow, std::vector<Recomputation> online, int64_t space,
                                      uint64_t work, const std::stop_token& stop) {
  std::optional<Annealer::Result> best = Annealer(flow, online, 0).search(space, work, 1, stop);
  if (best && best->recomputations.empty()) return {};
  const auto top = static_cast<int>(std::log(static_cast<double>(space)) / std::log(kRungRatio));
  for (int rung = top; rung > top - kRungs; --rung) {
    const auto limit = static_cast<int64_t>(std::pow(kRungRatio, rung));
    Annealer annealer(flow, {}, static_cast<uint64_t>(rung));
    if (!annealer.search(limit, work, 1, stop)) {
      if (rung < top || !best) continue;
      best = Annealer(flow, best->recomputations, 0).search(space, kWorkOfALongSearch * work, 0, stop);
      break;
    }
    // Rungs are compared only once each has used the bytes above it.
    std::optional<Annealer::Result> found = annealer.search(space, work / 3, 0.3, stop);
    if (found && (!best || found->cost_ns < best->cost_ns)) best = std::move(found);
  }
  return best ? std::move(best->recomputations) : std::move(online);
}

std::optional<Annealer::Result> adapt(const Plan& relative, const Dataflow& flow, int64_t space, uint64_t work,
                                      const std::stop_token& stop) {
  std::vector<Recomputation> runs;
  for (uint32_t stage = 0; stage < relative.stages.size(); ++stage) {
    for (const Plan::Run& run : std::span(relative.stages[stage]).first(relative.stages[stage].size() - 1)) {
      const uint32_t op = flow.values[run.first_output].producer;
      if (flow.ops[op].can_run_again_at(stage)) runs.push_back({stage, op});
    }
  }
  return Annealer(flow, runs, 0).search(space, work, 0, stop);
}

double work_for(const Dataflow& flow, double effort) {
  return effort * std::min(kMostWork, kWorkPerOp * static_cast<double>(flow.ops.size()));
}

// What it leaves behind without lineage, as gradients, goes to the host like the rest, and takes none of its room.
Step without_what_it_leaves(Step step) {
  for (Step::ValueFacts& facts : step.values) {
    if (facts.lost_lineage_at != Step::kNever && facts.released_at == Step::kNever) facts.bytes = kAlignment;
  }
  for (Step::Event& event : step.events) {
    if (event.output_count > 0 && step.values[event.first_output].bytes == kAlignment) event.overwritten_input = -1;
  }
  return step;
}

// Room that the step's own values leave holds streamed ones, which then need no fetch. That is worth more
// recomputation for as long as the fetches take longer than the kernels that they run beside.
size_t own_share_of(size_t room, const Step& step, double effort, const std::stop_token& stop) {
  constexpr double kOverlap = 0.9;
  constexpr double kShrink = 0.8;
  const Dataflow flow(step, room);
  double compute_ns = 0;
  for (const Dataflow::Op& op : flow.ops) compute_ns += op.cost_ns;
  const auto stall_ns = [&](size_t own, double recompute_ns) {
    const double held = static_cast<double>(room - own) / static_cast<double>(step.streamed.bytes + 1);
    const double fetch_ns = static_cast<double>(step.streamed.visited_bytes) * (1 - held) * step.streamed.ns_per_byte;
    return std::max(fetch_ns - kOverlap * (compute_ns + recompute_ns), 0.0);
  };
  size_t best = room;
  double best_ns = kInfinity;
  for (size_t own = room; own > flow.reserve_bytes && stall_ns(best, 0) > 0;
       own = align_down(static_cast<size_t>(kShrink * static_cast<double>(own)))) {
    const std::optional<Annealer::Result> found =
        Annealer(flow, {}, 0)
            .search(static_cast<int64_t>(own - flow.reserve_bytes),
                    static_cast<uint64_t>(kShortSearch * work_for(flow, effort)), 1, stop);
    const double total_ns = found ? found->cost_ns + stall_ns(own, found->cost_ns) : kInfinity;
    if (total_ns >= best_ns) break;
    best = own;
    best_ns = total_ns;
  }
  return best;
}

// Streamed values come and go all over the arena, so a step beside them gets no offsets. It leaves some holes instead.
std::optional<Plan> plan_beside_streams(const Step& whole, size_t room, double effort, const std::stop_token& stop) {
  constexpr size_t kBytesPerHole = 24;
  const Step step = without_what_it_leaves(whole);
  const size_t own = own_share_of(room, step, effort, stop);
  const Dataflow flow(step, own);
  if (flow.reserve_bytes + own / kBytesPerHole >= own) return std::nullopt;
  const auto space = static_cast<int64_t>(own - own / kBytesPerHole - flow.reserve_bytes);
  const auto work = static_cast<uint64_t>(kShortSearch * work_for(flow, effort));
  const std::vector<Recomputation> start = best_start(flow, online_schedule(step, flow, own, stop), space, work, stop);
  const std::optional<Annealer::Result> found = Annealer(flow, start, 0).search(space, 4 * work, 1, stop);
  if (!found) return std::nullopt;
  const Layout layout(flow, found->recomputations);
  Plan plan = layout.to_plan({std::vector(layout.intervals().size(), Packing::kUnplaced)}, room);
  // Time enough to send away an eighth of the room.
  plan.coming_bytes = layout.coming_bytes(static_cast<double>(room) / 8 * step.streamed.ns_per_byte);
  for (size_t& bytes : plan.coming_bytes) bytes += bytes / kBytesPerHole;
  plan.overhead_ns = found->cost_ns;
  return plan;
}

}  // namespace

std::optional<Plan> make_plan(const Step& step, size_t room, double effort, const std::stop_token& stop,
                              const Plan* relative) {
  if (step.streamed.ns_per_byte > 0) return plan_beside_streams(step, room, effort, stop);
  const Dataflow flow(step, room);
  if (flow.reserve_bytes >= room) return std::nullopt;
  const auto space = static_cast<int64_t>(room - flow.reserve_bytes);
  const double work = work_for(flow, effort);
  const auto share = [&](double part) { return static_cast<uint64_t>(work * part); };

  const uint64_t short_search = share(kShortSearch);
  const std::optional<Annealer::Result> adapted =
      relative == nullptr ? std::nullopt : adapt(*relative, flow, space, kWorkOfALongSearch * short_search, stop);
  const std::vector<Recomputation> start =
      adapted ? adapted->recomputations
              : best_start(flow, online_schedule(step, flow, room, stop), space, short_search, stop);
  Annealer annealer(flow, start, 0);
  std::optional<Plan> best;
  int64_t limit = space;
  for (int round = 0; round < kRounds && !stop.stop_requested(); ++round) {
    const std::optional<Annealer::Result> found =
        annealer.search(limit, share(round == 0 ? 0.15 : 0.06), round == 0 ? 1 : 0.5, stop);
    if (!found || (best && found->cost_ns >= best->overhead_ns)) break;
    const Layout layout(flow, found->recomputations);
    const Packing packing = pack(layout.intervals(), space, share(0.04), stop);
    Plan plan = layout.to_plan(packing, room);
    const std::optional<double> overhead = overhead_when_followed(step, plan);
    if (overhead && (!best || *overhead < best->overhead_ns)) {
      plan.overhead_ns = *overhead;
      best = std::move(plan);
    }
    if (packing.unplaced_bytes == 0) break;
    limit = std::min(limit, found->peak_bytes) - space / 200 * (round + 1);
  }
  return best;
}

}  // namespace remat::internal
