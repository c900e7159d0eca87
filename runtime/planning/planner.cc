// Chooses recomputations for a limit, then places the blocks. Blocks that do not pack are placed by moving others, so
// a lower limit can be the faster one: several are tried.
#include <remat/runtime/planning/planner.h>

#include <remat/allocator/score.h>
#include <remat/base/error.h>
#include <remat/runtime/planning/annealer.h>
#include <remat/runtime/planning/autopilot.h>
#include <remat/runtime/planning/layout.h>
#include <remat/runtime/planning/online_schedule.h>
#include <remat/runtime/planning/player.h>
#include <remat/runtime/planning/trips.h>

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

std::optional<double> overhead_when_followed(const Step& step, const Plan& plan) {
  Memory memory;
  ModelledLink link(step.host.link);
  Engine engine(memory, plan.room);
  engine.set_host_capacity(link, step.host.bytes);
  engine.set_depth_limit(UINT32_MAX);  // the step says where lineage ends
  Autopilot autopilot(engine);
  autopilot.impose(std::make_shared<Plan>(plan));
  Player player(engine, step);
  try {
    for (size_t event = 0; event < step.events.size(); ++event) player.play(event);
  } catch (const OutOfMemory&) {
    return std::nullopt;
  }
  return engine.residency().uses_host() ? std::nullopt : std::optional(engine.counters().overhead_ns);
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

// Streamed values come and go all over the arena, so a step beside them gets no offsets. It leaves some holes instead.
constexpr size_t kBytesPerHole = 24;

size_t without_holes(size_t bytes) { return align_down(bytes - bytes / kBytesPerHole); }

int64_t space_between_holes(const Dataflow& flow, size_t bytes) {
  return static_cast<int64_t>(without_holes(bytes)) - static_cast<int64_t>(flow.reserve_bytes);
}

struct OwnShare {
  size_t bytes;
  std::optional<Annealer::Result> schedule{};  // one that fits it, unless the share is the whole room
};

// Room that the step's own values leave holds streamed ones, which then need no fetch. That is worth more
// recomputation for as long as the fetches take longer than the kernels that they run beside.
OwnShare own_share_of(size_t room, const Step& step, const Dataflow& flow, uint64_t work, const std::stop_token& stop) {
  constexpr double kOverlap = 0.9;
  constexpr double kShrink = 0.8;
  double compute_ns = 0;
  for (const Dataflow::Op& op : flow.ops) compute_ns += op.cost_ns;
  const auto stall_ns = [&](size_t own, double recompute_ns) {
    const double held = static_cast<double>(room - own) / static_cast<double>(step.streamed.bytes + 1);
    const double fetch_ns = static_cast<double>(step.streamed.visited_bytes) * (1 - held) * step.host.link.ns_per_byte;
    return std::max(fetch_ns - kOverlap * (compute_ns + recompute_ns), 0.0);
  };
  OwnShare best{room};
  double best_ns = kInfinity;
  for (size_t own = room; space_between_holes(flow, own) > 0 && stall_ns(best.bytes, 0) > 0;
       own = align_down(static_cast<size_t>(kShrink * static_cast<double>(own)))) {
    std::optional<Annealer::Result> found = Annealer(flow, {}, 0).search(space_between_holes(flow, own), work, 1, stop);
    const double total_ns = found ? found->cost_ns + stall_ns(own, found->cost_ns) : kInfinity;
    if (total_ns >= best_ns) break;
    best = {own, std::move(found)};
    best_ns = total_ns;
  }
  return best;
}

std::optional<Plan> plan_beside_streams(const Step& whole, size_t room, double effort, const std::stop_token& stop) {
  const Step step = without_what_it_leaves(whole);
  const Dataflow flow(step, room);
  if (space_between_holes(flow, room) <= 0) return std::nullopt;
  const auto work = static_cast<uint64_t>(kShortSearch * work_for(flow, effort));
  OwnShare own = own_share_of(room, step, flow, work, stop);
  const int64_t space = space_between_holes(flow, own.bytes);
  const std::vector<Recomputation> start =
      best_start(flow, online_schedule(step, flow, without_holes(own.bytes), stop), space, work, stop);
  std::optional<Annealer::Result> found = Annealer(flow, start, 0).search(space, 4 * work, 1, stop);
  // On a slow link the share is near the smallest that works, where a second search may not have the first one's luck.
  if (own.schedule && (!found || own.schedule->cost_ns < found->cost_ns)) found = std::move(own.schedule);
  if (!found) return std::nullopt;
  const Layout layout(flow, found->recomputations);
  Plan plan = layout.to_plan({std::vector(layout.intervals().size(), Packing::kUnplaced)}, room);
  // Time enough to send away an eighth of the room.
  plan.coming_bytes = layout.coming_bytes(static_cast<double>(room) / 8 * step.host.link.ns_per_byte);
  for (size_t& bytes : plan.coming_bytes) bytes += bytes / kBytesPerHole;
  plan.overhead_ns = found->cost_ns;
  return plan;
}

// One step's search, in a room that nothing else comes into.
class Search {
 public:
  Search(const Step& step, size_t room, double effort, const std::stop_token& stop, const Plan* relative)
      : step_(step), flow_(step, room), room_(room), work_(work_for(flow_, effort)), stop_(stop), relative_(relative) {}

  bool has_space() const { return flow_.reserve_bytes < room_; }
  std::optional<Plan> without_trips() const { return refine(flow_, start_within(0)); }

  // Trips are chosen for a schedule that counts on all that the link can carry. More recomputations then make up for
  // what they fall short by. Near the smallest budget that can fail, and then it counts on less.
  std::optional<Plan> with_trips() const {
    const int64_t most = most_bytes_away(flow_, step_.host);
    for (const int64_t hoped : {most, most / 3}) {
      const Layout hopeful(flow_, start_within(hoped));
      Dataflow flow = flow_;
      flow.take_trips(choose_trips(flow_, hopeful, space(), step_.host, stop_));
      if (flow.trips.empty()) break;
      if (std::optional<Plan> plan = refine(flow, hopeful.schedule().recomputations())) return plan;
    }
    return std::nullopt;
  }

 private:
  int64_t space() const { return static_cast<int64_t>(room_ - flow_.reserve_bytes); }
  uint64_t share(double part) const { return static_cast<uint64_t>(work_ * part); }

  std::vector<Recomputation> start_within(int64_t extra_bytes) const {
    const int64_t limit = space() + extra_bytes;
    if (relative_ != nullptr) {
      const uint64_t work = kWorkOfALongSearch * share(kShortSearch);
      if (auto adapted = adapt(*relative_, flow_, limit, work, stop_)) return std::move(adapted->recomputations);
    }
    const size_t room = room_ + align_down(static_cast<size_t>(extra_bytes));
    return best_start(flow_, online_schedule(step_, flow_, room, stop_), limit, share(kShortSearch), stop_);
  }

  std::optional<Plan> refine(const Dataflow& flow, const std::vector<Recomputation>& start) const {
    Annealer annealer(flow, start, 0);
    std::optional<Plan> best;
    int64_t limit = space();
    for (int round = 0; round < kRounds && !stop_.stop_requested(); ++round) {
      const std::optional<Annealer::Result> found =
          annealer.search(limit, share(round == 0 ? 0.15 : 0.06), round == 0 ? 1 : 0.5, stop_);
      if (!found || (best && found->cost_ns >= best->overhead_ns)) break;
      const Layout layout(flow, found->recomputations);
      const Packing packing = pack(layout.intervals(), space(), share(0.04), stop_);
      Plan plan = layout.to_plan(packing, room_);
      const std::optional<double> overhead = overhead_when_followed(step_, plan);
      if (overhead && (!best || *overhead < best->overhead_ns)) {
        plan.overhead_ns = *overhead;
        best = std::move(plan);
      }
      if (packing.unplaced_bytes == 0) break;
      limit = std::min(limit, found->peak_bytes) - space() / 200 * (round + 1);
    }
    return best;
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
  if (step.host.streams) return plan_beside_streams(step, room, effort, stop);
  const Search search(step, room, effort, stop, relative);
  if (!search.has_space()) return std::nullopt;
  if (step.host.bytes == 0) return search.without_trips();
  // Both are made, so that a host budget never gives a worse plan.
  std::future<std::optional<Plan>> other = std::async([&] { return search.with_trips(); });
  std::optional<Plan> plain = search.without_trips();
  std::optional<Plan> travelling = other.get();
  return travelling && (!plain || travelling->overhead_ns < plain->overhead_ns) ? std::move(travelling)
                                                                                : std::move(plain);
}

}  // namespace remat::internal
