#include <remat/runtime/planning/autopilot.h>

#include <algorithm>

namespace remat::internal {
namespace {

// A step that fits has no need of the search's thread, unless it moves many blocks.
bool is_worth_a_plan(const Step& step, double overhead_ns) {
  if (overhead_ns == 0 || step.pressure != Step::Pressure::kFits) return overhead_ns > 0;
  double kernels_ns = 0;
  for (const Step::Event& event : step.events) kernels_ns += event.cost_ns;
  return overhead_ns > kernels_ns / 200;
}

}  // namespace

Autopilot::Autopilot(Engine& engine)
    : engine_(engine), recorder_(engine.values()), subscription_(engine.observers(), *this) {
  engine.set_advisor(this);
}

void Autopilot::set_enabled(bool enabled) {
  abandon();
  library_.clear();
  enabled_ = enabled;
}

void Autopilot::impose(std::shared_ptr<const Plan> plan) {
  imposed_ = true;
  recorder_.open(0, {});
  take_plan(std::move(plan));
}

PlacementHints Autopilot::before_call(const Call& call) {
  call_is_a_stage_ = false;
  if (recorder_.is_open() && !imposed_ && recorder_.is_ended_by(call)) end_step();
  // It needs nothing of a plan. Gradients are added so in every micro-batch but the first, and those stay alike.
  const auto has_lineage = [](const Value* value) { return value->has_lineage; };
  if (call.only_writes && std::none_of(call.inputs.begin(), call.inputs.end(), has_lineage)) {
    if (recorder_.is_open()) recorder_.add_write(call);
    return {};
  }
  if (!recorder_.is_open()) {
    if (!enabled_ || !call.replayable || (call.output_bytes.empty() && !call.allocates)) return {};
    begin_step();
  }
  recorder_.add_run(call);
  call_is_a_stage_ = true;
  return follow();
}

// The room is what the older values leave, wherever they are now. So it is the same at the start of each step.
void Autopilot::begin_step() {
  const Arena& arena = engine_.arena();
  const HostTier& host = engine_.host();
  overhead_at_start_ns_ = engine_.counters().overhead_ns;
  const size_t away = host.live_sole_bytes();
  const bool has_fixed_places = away == 0 && engine_.is_over_budget();
  room_ = has_fixed_places ? arena.joinable_bytes() : arena.free_bytes() - std::min(away, arena.free_bytes());
  recorder_.open(arena.capacity(),
                 host.has_budget() ? Step::Host{host.budget(), LinkSpeed::of(host.link())} : Step::Host{});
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
  if (engine_.is_over_budget())
    recorder_.raise_pressure(engine_.is_streaming() ? Step::Pressure::kStreams : Step::Pressure::kEvicts);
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
  const double overhead_ns = engine_.counters().overhead_ns - overhead_at_start_ns_;
  if (!was_planned && !is_worth_a_plan(recorder_.step(), overhead_ns)) return;
  try {
    library_.observe({recorder_.step(), recorder_.prints(), room_, overhead_ns, was_planned});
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
    base_ = plan_->pressure == Step::Pressure::kStreams ? 0 : engine_.vacate(std::min(plan_->height, room_));
    overhead_at_start_ns_ = engine_.counters().overhead_ns;
  }
}

PlacementHints Autopilot::placed(const Plan::Run& run) {
  if (base_ == 0) return run.offsets;
  offsets_ = run.offsets;
  for (size_t& offset : offsets_) offset = placed(offset);
  return offsets_;
}

void Autopilot::make_way_for(const Plan::Run& run) {
  const std::span<Value* const> values = recorder_.values();
  for (const uint32_t index : run.sends) {
    if (values[index] != nullptr) engine_.send(values[index]);
  }
  for (const uint32_t index : run.drops) {
    if (values[index] != nullptr) engine_.evict(values[index]);
  }
  for (const Plan::Fetch& fetch : run.fetches) {
    if (values[fetch.value] != nullptr) engine_.fetch(values[fetch.value], placed(fetch.offset));
  }
}

PlacementHints Autopilot::follow() {
  if (!imposed_) choose_plan();
  if (!plan_) return {};
  const std::span<Value* const> values = recorder_.values();
  const size_t stage = recorder_.prints().size() - 1;
  if (!plan_->coming_bytes.empty()) coming_bytes_ = plan_->coming_bytes[stage];
  const std::vector<Plan::Run>& runs = plan_->stages[stage];
  for (const Plan::Run& run : runs) {
    make_way_for(run);
    if (&run == &runs.back()) break;
    const auto outputs = values.subspan(run.first_output, run.output_count);
    // In this step a value may have lost its lineage, and be on the host. The engine then fetches it when it is needed.
    const auto absent = std::ranges::find_if(
        outputs, [](const Value* value) { return value != nullptr && !value->resident && value->is_evictable(); });
    if (absent != outputs.end()) engine_.recompute(*absent, placed(run));
  }
  engine_.count_planned_stage();
  return placed(runs.back());
}

void Autopilot::take_plan(std::shared_ptr<const Plan> plan) {
  plan_ = std::move(plan);
  coming_bytes_.reset();
  if (plan_->pressure != Step::Pressure::kFits) engine_.set_over_budget();
}

void Autopilot::leave_plan() {
  if (!plan_) return;
  plan_ = nullptr;
  for (Value* value : recorder_.values()) {
    if (value != nullptr && !value->live && value->is_evictable()) engine_.drop(value);
  }
}

}  // namespace remat::internal
