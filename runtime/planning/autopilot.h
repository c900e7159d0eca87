#pragma once

#include <remat/runtime/engine/runner.h>
#include <remat/runtime/planning/plan_library.h>
#include <remat/runtime/planning/step_recorder.h>

namespace remat::internal {

// The `auto` policy: it watches for steps that repeat, and follows their plans for as long as the ops match. Off a
// plan, the engine evicts by score.
class Autopilot {
 public:
  Autopilot(Residency& residency, Runner& runner) : residency_(residency), runner_(runner) {}

  // Also forgets all plans.
  void set_enabled(bool enabled);
  // Follows `plan` from the next stage on, whatever the stages are. The planner judges its plans so.
  void impose(std::shared_ptr<const Plan> plan);

  // Each begins a stage, makes the plan's drops and recomputations, and returns the plan's placement, if any.
  PlacementHints before_run(const Call& call);
  PlacementHints before_allocation(size_t bytes);
  void before_read(std::span<Value* const> values);
  void after_stage(std::span<Value* const> outputs);
  // The step is of no use any more: a stage failed, or the budget changed.
  void abandon_step();

  void on_fix(const Value& value);
  void on_release(const Value& value);
  void on_destroy(const Value& value);
  // Call after a fix or a release.
  void check_for_end();

  // Whether the plan, not the release, decides when the value is dropped.
  bool controls(const Value& value) const { return plan_ && recorder_.made(value); }
  PlanLibrary& library() { return library_; }

 private:
  void end_step();
  PlacementHints follow();
  void choose_plan();
  void take_plan(std::shared_ptr<const Plan> plan);
  void leave_plan();

  Residency& residency_;
  Runner& runner_;
  bool enabled_ = true;
  bool imposed_ = false;
  StepRecorder recorder_;
  size_t room_ = 0;
  double overhead_at_start_ns_ = 0;
  std::shared_ptr<const Plan> plan_;
  const std::vector<uint64_t>* expected_hashes_ = nullptr;
  PlanLibrary library_;
};

}  // namespace remat::internal
