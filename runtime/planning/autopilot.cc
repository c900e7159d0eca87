#include <remat/runtime/planning/autopilot.h>

#include <algorithm>

namespace remat::internal {

Autopilot::Autopilot(Engine& engine)
    : engine_(engine),
      residency_(engine.residency()),
      recorder_(engine.lineage()),
      subscription_(engine.observers(), *this) {
  engine.set_advisor(this);
}

void Autopilot::set_enabled(bool enabled) {
  abandon();
  library_.clear();
  enabled_ = enabled;
}

void Autopilot::impose(std::shared_ptr<const Plan> plan) {
  imposed_ = true;
  recorder_.open();
  take_plan(std::move(plan));
}

PlacementHints Autopilot::before_call(const Call& call) {
  if (recorder_.is_open() && !imposed_ && recorder_.is_ended_by(call)) end_step();
  if (!recorder_.is_open()) {
    if (!enabled_ || !call.replayable || call.output_bytes.empty()) return {};
    recorder_.open();
    room_ = residency_.arena().free_bytes();
    overhead_at_start_ns_ = residency_.counters().overhead_ns;
  }
  recorder_.add_run(call);
  return follow();
}

PlacementHints Autopilot::before_allocation(size_t bytes) {
  if (!recorder_.is_open()) return {};
  recorder_.add_allocation(bytes);
  return follow();
}

void Autopilot::before_read(std::span<Value* const> values) {
  if (!recorder_.is_open() || !recorder_.add_read(values)) return;
  follow();
  end_stage({});
}

void Autopilot::end_stage(std::span<Value* const> outputs) {
  if (!recorder_.is_open()) return;
  recorder_.adopt(outputs);
  if (!imposed_ && recorder_.hashes().size() >= StepRecorder::kMostStages) abandon();
}

void Autopilot::abandon() {
  leave_plan();
  recorder_.close();
}

void Autopilot::on_end_lineage(const Value& value) {
  if (value.has_lineage && recorder_.made(value)) recorder_.on_end_lineage(value);
}

void Autopilot::on_release(const Value& value) {
  if (recorder_.made(value)) recorder_.on_release(value);
}

void Autopilot::on_destroy(const Value& value) {
  if (recorder_.made(value)) recorder_.on_destroy(value);
}

void Autopilot::after_letting_go() {
  if (recorder_.is_open() && !imposed_ && recorder_.has_run_down()) end_step();
}

void Autopilot::end_step() {
  const bool was_planned = plan_ && plan_->stages.size() == recorder_.hashes().size();
  abandon();
  if (!residency_.is_short()) return;  // a plan might evict, and a program that fits must lose nothing
  try {
    library_.observe({recorder_.step(), recorder_.hashes(), room_,
                      residency_.counters().overhead_ns - overhead_at_start_ns_, was_planned});
  } catch (const std::exception&) {
    set_enabled(false);  // no thread or no host memory for planning; this may be inside a tensor's destructor
  }
}

void Autopilot::choose_plan() {
  const std::vector<uint64_t>& hashes = recorder_.hashes();
  const size_t stage = hashes.size() - 1;
  if (plan_ ? stage < expected_hashes_->size() && (*expected_hashes_)[stage] == hashes.back() : stage > 0) return;
  const PlanLibrary::Entry* entry = library_.find(hashes, room_);
  if (entry == nullptr) return leave_plan();
  expected_hashes_ = &entry->hashes;
  take_plan(entry->plan);
  if (stage == 0) {
    residency_.vacate_below(std::min(plan_->height, room_));
    overhead_at_start_ns_ = residency_.counters().overhead_ns;
  }
}

PlacementHints Autopilot::follow() {
  if (!imposed_) choose_plan();
  if (!plan_) return {};
  const std::span<Value* const> values = recorder_.values();
  const std::vector<Plan::Run>& runs = plan_->stages[recorder_.hashes().size() - 1];
  for (const Plan::Run& run : runs) {
    for (const uint32_t index : run.drops) {
      Value* value = values[index];
      if (value != nullptr && value->resident && value->is_evictable()) residency_.evict(value);
    }
    if (&run == &runs.back()) break;
    const auto outputs = values.subspan(run.first_output, run.output_count);
    const auto absent = std::find_if(outputs.begin(), outputs.end(),
                                     [](const Value* value) { return value != nullptr && !value->resident; });
    if (absent != outputs.end()) engine_.runner().recompute((*absent)->producer, run.offsets);
  }
  ++residency_.counters().planned_stages;
  return runs.back().offsets;
}

void Autopilot::take_plan(std::shared_ptr<const Plan> plan) {
  plan_ = std::move(plan);
  residency_.set_short(true);
  residency_.set_on_plan(true);
}

void Autopilot::leave_plan() {
  if (!plan_) return;
  plan_ = nullptr;
  residency_.set_on_plan(false);
  for (Value* value : recorder_.values()) {
    if (value != nullptr && !value->live && value->is_evictable()) residency_.drop(value);
  }
}

}  // namespace remat::internal
