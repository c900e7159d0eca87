// Chooses recomputations for a limit, then places the blocks. Blocks that do not pack are placed by moving others, so
// a lower limit can be the faster one: several are tried.
#include <remat/runtime/planning/planner.h>

#include <remat/base/error.h>
#include <remat/runtime/planning/annealer.h>
#include <remat/runtime/planning/autopilot.h>
#include <remat/runtime/planning/online_schedule.h>
#include <remat/runtime/planning/packer.h>
#include <remat/runtime/planning/player.h>

#include <algorithm>
#include <cmath>

namespace remat::internal {
namespace {

constexpr double kMostWork = 4e9;
constexpr double kWorkPerOp = 1e7;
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

}  // namespace

std::optional<Plan> make_plan(const Step& step, size_t room, double effort, const std::stop_token& stop,
                              const Plan* relative) {
  const Dataflow flow(step, room);
  if (flow.reserve_bytes >= room) return std::nullopt;
  const auto space = static_cast<int64_t>(room - flow.reserve_bytes);
  const double work = effort * std::min(kMostWork, kWorkPerOp * static_cast<double>(flow.ops.size()));
  const auto share = [&](double part) { return static_cast<uint64_t>(work * part); };

  const uint64_t short_search = share(0.055);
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
