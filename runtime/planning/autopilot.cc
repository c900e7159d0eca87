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
  recorder_.open({});
  take_plan(std::move(plan));
}

PlacementHints Autopilot::before_call(const Call& call) {
  call_is_a_stage_ = false;
  if (recorder_.is_open() && !imposed_ && recorder_.is_ended_by(call)) end_step();
  // It needs nothing of a plan. Gradients are added so in every micro-batch but the first, and those stay alike.
  const auto has_lineage = [](const Value* value) { return value->has_lineage; };
  if (call.only_writes && std::none_of(call.inputs.begin(), call.inputs.end(), has_lineage)) return {};
  if (!recorder_.is_open()) {
    if (!enabled_ || !call.replayable || (call.output_bytes.empty() && !call.allocates)) return {};
    begin_step();
  }
  recorder_.add_run(call);
  call_is_a_stage_ = true;
  return follow();
}

void Autopilot::begin_step() {
  const Arena& arena = residency_.arena();
  overhead_at_start_ns_ = residency_.counters().overhead_ns;
  if (residency_.uses_host()) {
    // Whatever is there now can leave, but the values on their way need room too.
    room_ = align_down(arena.capacity() - residency_.window_bytes());
  } else {
    room_ = residency_.is_short() ? arena.joinable_bytes() : arena.free_bytes();
  }
  const HostTier& host = residency_.host();
  recorder_.open(host.is_on() ? Step::Host{host.capacity(), LinkSpeed::of(host.link()), residency_.uses_host()}
                              : Step::Host{});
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

void Autopilot::on_call(const Call& call, std::span<Value* const> outputs) {
  if (call_is_a_stage_) end_stage(outputs, &call);
}

void Autopilot::end_stage(std::span<Value* const> outputs, const Call* call) {
  if (!recorder_.is_open()) return;
  recorder_.adopt(outputs, call);
  if (!imposed_ && recorder_.prints().size() >= StepRecorder::kMostStages) abandon();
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
  if (!recorder_.is_open()) return;
  const bool was_planned = plan_ && plan_->stages.size() == recorder_.prints().size();
  abandon();
  if (!residency_.is_short()) return;  // a plan might evict, and a program that fits must lose nothing
  try {
    library_.observe({recorder_.step(), recorder_.prints(), room_,
                      residency_.counters().overhead_ns - overhead_at_start_ns_, was_planned});
  } catch (const std::exception& error) {
    library_.note_failure(error);
    set_enabled(false);  // no thread or no host memory for planning; this may be inside a tensor's destructor
  }
}

void Autopilot::choose_plan() {
  const std::vector<Fingerprint>& prints = recorder_.prints();
  const size_t stage = prints.size() - 1;
  if (plan_ ? entry_->is_made_for(prints) : stage > 0) return;
  // A plan for other sizes is kept unless a better one turns up.
  const PlanLibrary::Entry* better = library_.find(prints, room_, plan_ ? entry_ : nullptr);
  if (better == nullptr) return leave_plan();
  if (plan_ && better == entry_) return;
  entry_ = better;
  take_plan(entry_->plan);
  if (stage == 0) {
    base_ = residency_.uses_host() ? 0 : residency_.vacate(std::min(plan_->height, room_));
    overhead_at_start_ns_ = residency_.counters().overhead_ns;
  }
}

PlacementHints Autopilot::placed(const Plan::Run& run) {
  if (base_ == 0) return run.offsets;
  offsets_ = run.offsets;
  for (size_t& offset : offsets_) offset = placed(offset);
  return offsets_;
}

void Autopilot::make_way_for(const Plan::Run& run) {
  const auto evictable = [&](uint32_t index, bool resident) {
    Value* value = recorder_.values()[index];
    return value != nullptr && value->resident == resident && value->is_evictable() ? value : nullptr;
  };
  HostTier& host = residency_.host();
  for (const uint32_t index : run.sends) {
    Value* value = evictable(index, true);
    if (value != nullptr && !value->on_host && host.can_take(*value)) host.send(value);
  }
  for (const uint32_t index : run.drops) {
    if (Value* value = evictable(index, true)) residency_.evict(value);
  }
  for (const Plan::Fetch& fetch : run.fetches) {
    Value* value = evictable(fetch.value, false);
    if (value != nullptr && value->on_host) residency_.try_to_fetch(value, placed(fetch.offset));
  }
}

PlacementHints Autopilot::follow() {
  if (!imposed_) choose_plan();
  if (!plan_) return {};
  const std::span<Value* const> values = recorder_.values();
  const size_t stage = recorder_.prints().size() - 1;
  if (!plan_->coming_bytes.empty()) residency_.set_on_plan(true, plan_->coming_bytes[stage]);
  const std::vector<Plan::Run>& runs = plan_->stages[stage];
  for (const Plan::Run& run : runs) {
    make_way_for(run);
    if (&run == &runs.back()) break;
    const auto outputs = values.subspan(run.first_output, run.output_count);
    // In this step a value may have lost its lineage, and be on the host. The engine then fetches it when it is needed.
    const auto absent = std::ranges::find_if(
        outputs, [](const Value* value) { return value != nullptr && !value->resident && value->is_evictable(); });
    if (absent != outputs.end()) engine_.runner().recompute((*absent)->producer, placed(run));
  }
  ++residency_.counters().planned_stages;
  return placed(runs.back());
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
