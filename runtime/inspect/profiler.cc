#include <remat/runtime/inspect/profiler.h>

#include <remat/allocator/score.h>

#include <algorithm>

namespace remat::internal {
namespace {

constexpr size_t kLargestListed = 20;

}  // namespace

Profiler::Profiler(Engine& engine, const Labels& labels)
    : engine_(engine), labels_(labels), subscription_(engine.observers(), *this) {
  for (const Value* value : engine.placed_values()) admit(*value, false);
  peak_bytes_ = engine.arena().used_bytes();
  placements_at_peak_ = placements_;
  if (engine.host().has_budget()) note_host_level();
}

std::array<ProfileRow*, 3> Profiler::rows(uint32_t module_row, uint32_t op_row) {
  return {&modules_[module_row], &ops_[op_row], &total_};
}

bool Profiler::timeline_has_room() {
  if (std::max({timeline_.stays.size(), timeline_.runs.size(), timeline_.host_levels.size()}) >= Timeline::kMostEntries)
    timeline_.is_cut = true;
  return !timeline_.is_cut;
}

uint32_t Profiler::begin_stay(uint32_t tenancy, const Value& value) {
  timeline_.stays.push_back({tenancy, false, value.block->offset, timeline_.end_ns, timeline_.end_ns});
  return static_cast<uint32_t>(timeline_.stays.size() - 1);
}

// An uploaded tensor has its shape only once it has been placed, and no tensor has one after its release.
void Profiler::learn_shape(const Value& value) {
  const auto resident = residents_.find(&value);
  if (resident != residents_.end() && resident->second.shape.empty()) resident->second.shape = labels_.shape_of(value);
}

void Profiler::admit(const Value& value, bool is_new) {
  Resident& resident = residents_[&value] = {placements_++, ops_.index_of(labels_[value].name), is_new};
  learn_shape(value);
  if (!timeline_has_room()) return;
  resident.stay = begin_stay(static_cast<uint32_t>(timeline_.tenancies.size()), value);
  timeline_.tenancies.emplace_back();
}

void Profiler::on_place(const Value& value) {
  admit(value, !value.was_computed && labels_[value].kind != MemoryKind::kWorkspace);
  modules_.use(modules_.index_of(labels_[value].origin));
  ops_.use(residents_.at(&value).op_row);
  if (engine_.arena().used_bytes() <= peak_bytes_) return;
  peak_bytes_ = engine_.arena().used_bytes();
  placements_at_peak_ = placements_;
  dropped_since_peak_.clear();
}

void Profiler::on_drop(const Value& value) {
  learn_shape(value);
  const Label& label = labels_[value];
  Resident resident = std::move(residents_.extract(&value).mapped());
  Timeline::Tenancy tenancy{modules_.index_of(label.origin), resident.op_row, 0, label.kind, value.bytes};
  for (ProfileRow* row : rows(tenancy.module_row, tenancy.op_row)) {
    if (resident.is_new && label.kind == MemoryKind::kWorkspace) {
      row->workspace_bytes += value.bytes;  // a trace file has it as an output
    } else if (resident.is_new) {
      row->requested[label.kind] += value.bytes - label.padding;
      row->aligned_bytes += value.bytes;
    }
    row->evictions += resident.is_evicted ? 1 : 0;
    row->evicted_bytes += resident.is_evicted ? value.bytes : 0;
  }
  if (resident.stay != kUntracked) {
    Timeline::Stay& stay = timeline_.stays[resident.stay];
    stay.end_ns = timeline_.end_ns;
    stay.ends_in_eviction = resident.is_evicted && !timeline_.is_cut;
    tenancy.shape = shapes_.index_of(resident.shape);
    timeline_.tenancies[stay.tenancy] = tenancy;
  }
  if (resident.placement < placements_at_peak_) dropped_since_peak_.push_back({tenancy, std::move(resident.shape)});
}

void Profiler::on_move(const Value& value) {
  uint32_t& stay = residents_.at(&value).stay;
  if (!timeline_has_room()) return;
  if (value.resident) timeline_.end_ns += static_cast<uint64_t>(move_cost_ns(value.bytes));
  timeline_.stays[stay].end_ns = timeline_.end_ns;
  stay = begin_stay(timeline_.stays[stay].tenancy, value);
}

void Profiler::on_hand_over(const Value& from, const Value& to) {
  Resident resident = std::move(residents_.extract(&from).mapped());
  residents_[&to] = std::move(resident);
}

void Profiler::note_host_level() {
  const size_t bytes = engine_.host().used_bytes();
  host_.host_peak_bytes = std::max<uint64_t>(host_.host_peak_bytes, bytes);
  if (timeline_has_room()) timeline_.host_levels.push_back({timeline_.end_ns, bytes});
}

void Profiler::on_copy(const Value& value, Lane lane, double begins_ns, double ends_ns) {
  const bool is_sent = lane == Lane::kToHost;
  (is_sent ? host_.offloaded_bytes : host_.reloaded_bytes) += value.bytes;
  if (is_sent) note_host_level();
  if (!timeline_has_room()) return;
  (is_sent ? timeline_.sends : timeline_.fetches)
      .push_back(
          {timeline_.end_ns + static_cast<uint64_t>(begins_ns), timeline_.end_ns + static_cast<uint64_t>(ends_ns)});
}

void Profiler::on_wait(const Value& /*value*/, double ns) {
  const auto stall_ns = static_cast<uint64_t>(ns);
  host_.stall_ns += stall_ns;
  if (stall_ns == 0 || !timeline_has_room()) return;
  timeline_.stalls.push_back({timeline_.end_ns, timeline_.end_ns + stall_ns});
  timeline_.end_ns += stall_ns;
}

void Profiler::on_run(const Recipe& recipe, bool first_run) {
  const uint32_t module_row = modules_.use(modules_.index_of(labels_.origin_of(recipe)));
  const uint32_t op_row = ops_.use(ops_.index_of(recipe.name));
  const auto ns = static_cast<uint64_t>(recipe.cost_ns);
  for (ProfileRow* row : rows(module_row, op_row)) {
    ++(first_run ? row->runs : row->recomputations);
    (first_run ? row->compute_ns : row->recompute_ns) += ns;
    if (first_run && !recipe.allocates) row->workspace_bytes += align_up(recipe.workspace_bytes);
  }
  const auto* task = dynamic_cast<const ShapedTask*>(recipe.task.get());
  for (size_t i = 0; task != nullptr && i < recipe.outputs.size(); ++i) {
    if (recipe.outputs[i].value == nullptr) continue;
    std::string& shape = residents_.at(recipe.outputs[i].value).shape;
    if (shape.empty()) shape = task->output_shape(i);
  }
  if (!timeline_has_room()) return;
  timeline_.runs.push_back({module_row, op_row, !first_run, timeline_.end_ns, timeline_.end_ns + ns});
  timeline_.end_ns += ns;
}

void Profiler::note_call(Origin origin, std::vector<std::string> inputs, std::vector<std::string> outputs) {
  ProfileRow& row = modules_[modules_.use(modules_.index_of(origin))];
  row.inputs = std::move(inputs);
  row.outputs = std::move(outputs);
}

Profile Profiler::finish() {
  for (const Value* value : engine_.placed_values()) on_drop(*value);
  Profile profile;
  std::stable_sort(dropped_since_peak_.begin(), dropped_since_peak_.end(),
                   [](const HeldAtPeak& a, const HeldAtPeak& b) { return a.tenancy.bytes > b.tenancy.bytes; });
  for (const auto& [held, shape] : dropped_since_peak_) {
    for (ProfileRow* row : rows(held.module_row, held.op_row)) row->at_peak[held.kind] += held.bytes;
    if (profile.largest_at_peak.size() == kLargestListed) continue;
    const ProfileRow& module = modules_[held.module_row];
    profile.largest_at_peak.push_back({module.name, module.pass, ops_[held.op_row].name, held.kind, shape, held.bytes});
  }

  RowTable::Ordered modules = modules_.finish();
  RowTable::Ordered ops = ops_.finish();
  const auto renumber = [&](auto& entries) {
    for (auto& entry : entries) {
      entry.module_row = modules.positions[entry.module_row];
      entry.op_row = ops.positions[entry.op_row];
    }
  };
  renumber(timeline_.tenancies);
  renumber(timeline_.runs);
  timeline_.shapes = shapes_.texts();
  profile.modules = std::move(modules.rows);
  profile.ops = std::move(ops.rows);
  profile.total = total_;
  profile.total.name = "total";
  profile.total.running_total_bytes = total_.aligned_bytes;
  if (!timeline_.host_levels.empty()) profile.host = host_;
  profile.timeline = std::make_shared<Timeline>(std::move(timeline_));
  return profile;
}

}  // namespace remat::internal
