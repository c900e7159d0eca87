#include <remat/runtime/planning/online_schedule.h>

#include <remat/base/error.h>
#include <remat/runtime/planning/player.h>

#include <algorithm>

namespace remat::internal {
namespace {

struct RunLog {
  uint32_t stage = 0;
  std::vector<Recomputation> recomputations;
};

class LoggedOp final : public Task {
 public:
  explicit LoggedOp(RunLog& log) : log_(log), op_(log.stage) {}

  void run(const Placement& placement) override {
    if (!placement.first_run) log_.recomputations.push_back({log_.stage, op_});
  }

 private:
  RunLog& log_;
  uint32_t op_;
};

}  // namespace

std::vector<Recomputation> online_schedule(const Step& step, const Dataflow& flow, size_t room,
                                           const std::stop_token& stop) {
  RunLog log;
  Memory memory;
  Engine engine(memory, room);
  engine.set_over_budget();
  engine.set_depth_limit(UINT32_MAX);  // the step says where lineage ends
  Player player(engine, step, [&](size_t /*event*/) { return std::make_unique<LoggedOp>(log); });
  uint32_t stages = 0;
  try {
    for (size_t event = 0; event < step.events.size() && !stop.stop_requested(); ++event) {
      // What is rebuilt between stages must be there by the end of the earlier one.
      if (step.events[event].is_stage()) log.stage = stages++;
      player.play(event);
    }
  } catch (const OutOfMemory&) {  // NOLINT(bugprone-empty-catch): a beginning is still of use
  }

  std::vector<Recomputation> runs = std::move(log.recomputations);
  std::erase_if(
      runs, [&](Recomputation run) { return run.stage == run.op || !flow.ops[run.op].can_run_again_at(run.stage); });
  std::sort(runs.begin(), runs.end());
  runs.erase(std::unique(runs.begin(), runs.end()), runs.end());
  return runs;
}

}  // namespace remat::internal
