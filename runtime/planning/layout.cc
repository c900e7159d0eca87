#include <remat/runtime/planning/layout.h>

#include <remat/runtime/engine/advisor.h>

#include <algorithm>
#include <numeric>

namespace remat::internal {

Layout::Layout(const Dataflow& flow, const std::vector<Recomputation>& recomputations)
    : flow_(flow),
      schedule_(flow),
      runs_(recomputations),
      interval_of_(flow.values.size()),
      absences_(flow.values.size()) {
  for (const Recomputation& run : recomputations) schedule_.add(run);
  for (uint32_t op = 0; op < flow.ops.size(); ++op) runs_.push_back({op, op});
  std::sort(runs_.begin(), runs_.end());
  planned_.resize(runs_.size() + 1);
  for (const Offload& offload : flow.offloads) {
    const uint32_t back = index_of({offload.back_at, 0});
    const uint32_t away = index_of({offload.away_from, 0});
    const uint32_t producer = flow.values[offload.value].producer;
    planned_[index_of({producer, producer}) + 1].sends.push_back(offload.value);
    planned_[away].drops.push_back(offload.value);
    absences_[offload.value] = {away,
                                request({back, planned_[back].fetches.size(), true}, flow.values[offload.value].bytes)};
    planned_[back].fetches.push_back({offload.value, PlacementHint::kAnywhere});
  }
  for (Plan::Run& run : planned_) std::sort(run.sends.begin(), run.sends.end());
  for (uint32_t index = 0; index < runs_.size(); ++index) describe(index);
}

std::vector<int64_t> Layout::levels_by_run() const {
  std::vector<int64_t> levels(runs_.size() + 1);
  for (const Interval& interval : intervals_) {
    levels[interval.first] += interval.bytes;
    levels[interval.last + 1] -= interval.bytes;
  }
  std::partial_sum(levels.begin(), levels.end(), levels.begin());
  return levels;
}

std::vector<size_t> Layout::levels() const {
  const std::vector<int64_t> by_run = levels_by_run();
  std::vector<size_t> levels(flow_.ops.size());
  for (size_t run = 0; run < runs_.size(); ++run)
    levels[runs_[run].stage] = std::max(levels[runs_[run].stage], static_cast<size_t>(by_run[run]));
  return levels;
}

std::vector<size_t> Layout::coming_bytes(double ns_per_byte) const {
  const std::vector<int64_t> levels = levels_by_run();
  std::vector<size_t> coming(flow_.ops.size());
  int64_t ahead = 0;
  for (size_t run = runs_.size(); run-- > 0;) {
    ahead = std::max(levels[run], ahead - static_cast<int64_t>(flow_.ops[runs_[run].op].cost_ns / ns_per_byte));
    coming[runs_[run].stage] = static_cast<size_t>(ahead - levels[run]);
  }
  return coming;
}

Plan Layout::to_plan(const Packing& packing, size_t room) const {
  std::vector<Plan::Run> planned = planned_;
  for (size_t interval = 0; interval < requests_.size(); ++interval) {
    const Request& request = requests_[interval];
    Plan::Run& run = planned[request.run];
    size_t& place = request.is_fetch ? run.fetches[request.slot].offset : run.offsets[request.slot];
    const int64_t offset = packing.offsets[interval];
    place = offset == Packing::kUnplaced ? PlacementHint::kAnywhere : static_cast<size_t>(offset);
  }
  Plan plan{.stages = std::vector<std::vector<Plan::Run>>(flow_.ops.size()),
            .pressure = flow_.pressure,
            .room = room,
            .height = room - flow_.reserve_bytes};
  for (size_t index = 0; index < runs_.size(); ++index)
    plan.stages[runs_[index].stage].push_back(std::move(planned[index]));
  return plan;
}

size_t Layout::request(Request request, int64_t bytes) {
  intervals_.push_back({request.run, request.run, bytes});
  requests_.push_back(request);
  return intervals_.size() - 1;
}

// Of the first run that is not before it.
uint32_t Layout::index_of(Recomputation run) const {
  return static_cast<uint32_t>(std::lower_bound(runs_.begin(), runs_.end(), run) - runs_.begin());
}

void Layout::describe(uint32_t index) {
  const Recomputation run = runs_[index];
  const Dataflow::Op& op = flow_.ops[run.op];
  Plan::Run& planned = planned_[index];
  planned.first_output = op.event->first_output;
  planned.output_count = op.event->output_count;
  planned.offsets.assign(planned.output_count + 1, PlacementHint::kWithLasting);
  for (const uint32_t value : op.outputs) {
    const size_t slot = value - planned.first_output;
    const int64_t bytes = flow_.values[value].bytes;
    const bool in_place = slot == 0 && schedule_.is_in_place(run);
    if (in_place) planned.offsets[0] = PlacementHint::kInPlace;
    size_t& interval = interval_of_[value];
    interval = in_place ? interval_of_[op.overwritten] : request({index, slot, false}, bytes);
    if (const std::optional<Absence>& absence = absences_[value]; absence && run.stage == run.op) {
      intervals_[interval].last = absence->first_run - 1;
      interval = absence->interval_after;
    }
    intervals_[interval].last = index_of(schedule_.end_of_instance(value, run));
    if (flow_.pressure != Step::Pressure::kFits) planned_[intervals_[interval].last + 1].drops.push_back(value);
  }
  if (op.workspace_bytes > 0) request({index, planned.output_count, false}, op.workspace_bytes);
}

}  // namespace remat::internal
