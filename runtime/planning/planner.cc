// One search serves every step. It chooses the recomputations for a *limit* on the step's own bytes, lays the result
// out, and judges it by playing it on the engine. Only the limits that it tries differ:
//
//     the room                     and a little less if the blocks do not pack, since those are placed by moves
//     the room, and more           by what the link can carry away and bring back with no stall (offloads.h)
//     shares of the whole arena    if the weights are streamed: the rest holds weights, which then need no fetch
#include <remat/runtime/planning/planner.h>

#include <remat/allocator/score.h>
#include <remat/base/error.h>
#include <remat/runtime/planning/annealer.h>
#include <remat/runtime/planning/autopilot.h>
#include <remat/runtime/planning/layout.h>
#include <remat/runtime/planning/offloads.h>
#include <remat/runtime/planning/online_schedule.h>
#include <remat/runtime/planning/player.h>

#include <algorithm>
#include <cmath>
#include <future>

namespace remat::internal {
namespace {

constexpr double kMostWork = 4e9;
constexpr double kWorkPerOp = 1e7;
constexpr double kShortSearch = 0.055;  // of all the work
constexpr int kRounds = 5;
constexpr int kRungs = 5;
constexpr uint64_t kWorkOfALongSearch = 8;  // in short ones
constexpr double kRungRatio = 1.025;
constexpr double kShareRatio = 0.8;

// Weights are fetched ahead only once their order is known, and lie as they will only after a round of that.
std::optional<double> overhead_when_followed(const Step& step, const Plan& plan) try {
  const bool streams = step.pressure == Step::Pressure::kStreams;
  ModelledMemory memory(step.host.link);
  Engine engine(memory, streams ? step.capacity : plan.room);
  engine.set_host_budget(step.host.bytes);
  engine.set_depth_limit(UINT32_MAX);  // the step says where lineage ends
  Autopilot autopilot(engine);
  Player player(engine, step);
  const auto shared = std::make_shared<Plan>(plan);
  double before_ns = 0;
  for (int round = 0; round < (streams ? 3 : 1); ++round) {
    player.release_all();
    autopilot.impose(shared);
    before_ns = engine.counters().overhead_ns;
    for (size_t event = 0; event < step.events.size(); ++event) player.play(event);
  }
  return engine.counters().overhead_ns - before_ns;
} catch (const OutOfMemory&) {
  return std::nullopt;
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

void keep_better(std::optional<Plan>& best, std::optional<Plan> other) {
  if (other && (!best || other->overhead_ns < best->overhead_ns)) best = std::move(other);
}

class Search {
 public:
  Search(const Step& step, size_t room, double effort, const std::stop_token& stop, const Plan* relative)
      : step_(step), flow_(step, room), room_(room), work_(work_for(flow_, effort)), stop_(stop), relative_(relative) {}

  std::optional<Plan> run() const {
    if (flow_.reserve_bytes >= room_) return std::nullopt;
    if (step_.pressure == Step::Pressure::kFits) return without_recomputation();
    if (step_.pressure == Step::Pressure::kStreams) return in_best_share();
    // Both are made, so that a host budget never gives a worse plan.
    std::future<std::optional<Plan>> other;
    if (step_.host.bytes > 0) other = std::async([&] { return with_offloads(); });
    std::optional<Plan> best = refine(flow_, start_within(space()), space());
    if (other.valid()) keep_better(best, other.get());
    return best;
  }

 private:
  struct Verdict {
    std::optional<Plan> plan;
    bool is_packed;
  };

  int64_t space() const { return static_cast<int64_t>(room_ - flow_.reserve_bytes); }
  uint64_t share(double part) const { return static_cast<uint64_t>(work_ * part); }

  // A step that fits needs only places. If some blocks get none, the packing with the fewest such bytes may need far
  // more moves than the first one, which stacks the blocks by their lifetimes.
  std::optional<Plan> without_recomputation() const {
    Verdict verdict = judge(flow_, {});
    if (!verdict.is_packed) keep_better(verdict.plan, judge(flow_, {}, 0).plan);
    return std::move(verdict.plan);
  }

  // Offloads are chosen for a schedule that counts on all that the link can carry. More recomputations then make up for
  // what they fall short by. Near the smallest budget that can fail, and then it counts on less.
  std::optional<Plan> with_offloads() const {
    const int64_t most = most_bytes_away(flow_, step_.host);
    for (const int64_t hoped : {most, most / 3}) {
      const Layout hopeful(flow_, start_within(space() + hoped));
      Dataflow flow = flow_;
      flow.take_offloads(choose_offloads(flow_, hopeful, space(), step_.host, stop_));
      if (flow.offloads.empty()) break;
      if (std::optional<Plan> plan = refine(flow, hopeful.schedule().recomputations(), space())) return plan;
    }
    return std::nullopt;
  }

  // Each smaller share starts from the last one's schedule. It ends when the recomputations alone cost more than the
  // best plan's whole overhead.
  std::optional<Plan> in_best_share() const {
    std::optional<Plan> best;
    std::vector<Recomputation> start = start_within(space());
    std::vector<Recomputation> best_start = start;
    int64_t best_limit = space();
    for (int64_t limit = space(); !stop_.stop_requested();) {
      const std::optional<Annealer::Result> found =
          Annealer(flow_, start, 0).search(limit, share(kShortSearch), 1, stop_);
      if (!found || (best && found->cost_ns >= best->overhead_ns)) break;
      start = found->recomputations;
      std::optional<Plan> plan = judge(flow_, start).plan;
      if (plan && (!best || plan->overhead_ns < best->overhead_ns)) {
        best = std::move(plan);
        best_start = start;
        best_limit = limit;
      }
      limit = static_cast<int64_t>(kShareRatio * static_cast<double>(found->peak_bytes));
      if (limit == 0) break;
    }
    keep_better(best, refine(flow_, best_start, best_limit));
    return best;
  }

  std::vector<Recomputation> start_within(int64_t limit) const {
    if (relative_ != nullptr) {
      const uint64_t work = kWorkOfALongSearch * share(kShortSearch);
      if (auto adapted = adapt(*relative_, flow_, limit, work, stop_)) return std::move(adapted->recomputations);
    }
    const size_t room = align_down(static_cast<size_t>(limit) + flow_.reserve_bytes);
    return best_start(flow_, online_schedule(step_, flow_, room, stop_), limit, share(kShortSearch), stop_);
  }

  std::optional<Plan> refine(const Dataflow& flow, const std::vector<Recomputation>& start, int64_t limit) const {
    Annealer annealer(flow, start, 0);
    std::optional<Plan> best;
    for (int round = 0; round < kRounds && !stop_.stop_requested(); ++round) {
      const std::optional<Annealer::Result> found =
          annealer.search(limit, share(round == 0 ? 0.15 : 0.06), round == 0 ? 1 : 0.5, stop_);
      if (!found || (best && found->cost_ns >= best->overhead_ns)) break;
      Verdict verdict = judge(flow, found->recomputations);
      keep_better(best, std::move(verdict.plan));
      if (verdict.is_packed) break;
      limit = std::min(limit, found->peak_bytes) - space() / 200 * (round + 1);
    }
    return best;
  }

  Verdict judge(const Dataflow& flow, const std::vector<Recomputation>& recomputations,
                double packing_share = 0.04) const {
    const Layout layout(flow, recomputations);
    const bool streams = step_.pressure == Step::Pressure::kStreams;
    const Packing packing = streams ? Packing{std::vector(layout.intervals().size(), Packing::kUnplaced)}
                                    : pack(layout.intervals(), space(), share(packing_share), stop_);
    Plan plan = layout.to_plan(packing, room_);
    if (streams) plan.coming_bytes = layout.coming_bytes(step_.host.link.ns_per_byte);
    const std::optional<double> overhead_ns = overhead_when_followed(step_, plan);
    plan.overhead_ns = overhead_ns.value_or(kInfinity);
    return {overhead_ns ? std::optional(std::move(plan)) : std::nullopt, packing.unplaced_bytes == 0};
  }

  const Step& step_;
  Dataflow flow_;
  size_t room_;
  double work_;
  const std::stop_token& stop_;
  const Plan* relative_;
};

}  // namespace

std::optional<Plan> make_plan(const Step& step, size_t room, double effort, const std::stop_token& stop,
                              const Plan* relative) {
  if (step.pressure == Step::Pressure::kStreams) room = align_down(step.capacity - transit_bytes_in(step.capacity));
  return Search(step, room, effort, stop, relative).run();
}

}  // namespace remat::internal
