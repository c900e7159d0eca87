#pragma once

#include <remat/runtime/engine/engine.h>
#include <remat/runtime/planning/plan_library.h>
#include <remat/runtime/planning/step_recorder.h>

namespace remat::internal {

// The `auto` policy: it watches for steps that repeat, and follows their plans for as long as the ops match. Off a
// plan, the engine evicts by score.
class Autopilot final : private Advisor, private Observer {
 public:
  // It advises the engine for as long as it exists.
  explicit Autopilot(Engine& engine);
  ~Autopilot() override { engine_.set_advisor(nullptr); }

  // Also forgets all plans.
  void set_enabled(bool enabled);
  // Follows `plan` from the next stage on, whatever the stages are. The planner judges its plans so.
  void impose(std::shared_ptr<const Plan> plan);
  // For a driver that knows where a step ends, as when a forward pass follows a backward one. Without it, a tensor that
  // the program keeps from each micro-batch would join them all into one long step.
  void end_step();
  PlanLibrary& library() { return library_; }

 private:
  // Each begins a stage, makes the plan's drops and recomputations, and returns the plan's placement, if any.
  PlacementHints before_call(const Call& call) override;
  PlacementHints before_allocation(size_t bytes) override;
  void before_read(std::span<Value* const> values) override;
  void after_letting_go() override;
  void abandon() override;
  void forget_plans() override { set_enabled(enabled_); }
  bool controls(const Value& value) const override {
    return plan_ && plan_->pressure != Step::Pressure::kFits && recorder_.made(value);
  }
  std::optional<size_t> coming_bytes() const override { return plan_ ? coming_bytes_ : std::nullopt; }

  void on_call(const Call& call, std::span<Value* const> outputs) override;
  void on_allocate(Value* value) override { end_stage({&value, 1}); }
  void on_end_lineage(const Value& value) override;
  void on_release(const Value& value) override;
  void on_destroy(const Value& value) override;

  void begin_step();
  void end_stage(std::span<Value* const> outputs, const Call* call = nullptr);
  PlacementHints follow();
  void make_way_for(const Plan::Run& run);
  size_t placed(size_t offset) const { return offset < PlacementHint::kInPlace ? base_ + offset : offset; }
  PlacementHints placed(const Plan::Run& run);
  void choose_plan();
  void take_plan(std::shared_ptr<const Plan> plan);
  void leave_plan();

  Engine& engine_;
  bool enabled_ = true;
  bool imposed_ = false;
  StepRecorder recorder_;
  size_t room_ = 0;
  double overhead_at_start_ns_ = 0;
  std::shared_ptr<const Plan> plan_;
  const PlanLibrary::Entry* entry_ = nullptr;  // the plan's
  size_t base_ = 0;                            // where the plan's offsets start
  std::vector<size_t> offsets_;
  std::optional<size_t> coming_bytes_;
  bool call_is_a_stage_ = false;
  PlanLibrary library_;
  Subscription subscription_;
};

}  // namespace remat::internal
