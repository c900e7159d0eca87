#include <remat/runtime/profile/profiler.h>

#include <remat/allocator/score.h>
#include <remat/device/check.h>
#include <remat/runtime/spec.h>

#include <algorithm>
#include <atomic>

namespace remat::internal {
namespace {

constexpr size_t kLargestListed = 20;
std::atomic<int> running_profilers = 0;

}  // namespace

std::string shape_text(const Spec& spec) { return concat(spec.dtype, spec.sizes); }

Profiler::Profiler(Engine& engine) : engine_(engine) {
  for (const Block* block = engine.arena().lowest(); block != nullptr; block = block->above) {
    if (!block->is_hole()) admit(*static_cast<const Value*>(block->owner), false);
  }
  peak_bytes_ = engine.arena().used_bytes();
  placements_at_peak_ = placements_;
  engine_.residency().set_observer(this);
  ++running_profilers;
}

Profiler::~Profiler() {
  --running_profilers;
  engine_.residency().set_observer(nullptr);
}

bool Profiler::any_is_running() { return running_profilers.load(std::memory_order_relaxed) > 0; }

std::array<ProfileRow*, 3> Profiler::rows(uint32_t module_row, uint32_t op_row) {
  return {&modules_[module_row], &ops_[op_row], &total_};
}

bool Profiler::timeline_has_room() {
  if (std::max(timeline_.stays.size(), timeline_.runs.size()) >= Timeline::kMostEntries) timeline_.is_cut = true;
  return !timeline_.is_cut;
}

uint32_t Profiler::begin_stay(uint32_t tenancy, const Value& value) {
  timeline_.stays.push_back({tenancy, false, value.block->offset, timeline_.end_ns, timeline_.end_ns});
  return static_cast<uint32_t>(timeline_.stays.size() - 1);
}

uint32_t Profiler::shape_index(const std::string& shape) {
  const auto [entry, is_new] = shape_indices_.try_emplace(shape, timeline_.shapes.size());
  if (is_new) timeline_.shapes.push_back(shape);
  return entry->second;
}

void Profiler::admit(const Value& value, bool is_new) {
  Resident& resident = residents_[&value] = {placements_++, ops_.index_of(value.label), is_new};
  if (value.spec != nullptr) resident.shape = shape_text(*value.spec);
  if (!timeline_has_room()) return;
  resident.stay = begin_stay(static_cast<uint32_t>(timeline_.tenancies.size()), value);
  timeline_.tenancies.emplace_back();
}

void Profiler::on_place(const Value& value) {
  admit(value, !value.was_filled && value.kind != MemoryKind::kWorkspace);
  modules_.use(modules_.index_of(value.origin));
  ops_.use(residents_.at(&value).op_row);
  if (engine_.arena().used_bytes() <= peak_bytes_) return;
  peak_bytes_ = engine_.arena().used_bytes();
  placements_at_peak_ = placements_;
  dropped_since_peak_.clear();
}

void Profiler::on_drop(const Value& value) {
  Resident resident = std::move(residents_.extract(&value).mapped());
  Timeline::Tenancy tenancy{modules_.index_of(value.origin), resident.op_row, 0, value.kind, value.bytes};
  for (ProfileRow* row : rows(tenancy.module_row, tenancy.op_row)) {
    if (resident.is_new && value.kind == MemoryKind::kWorkspace) {
      row->workspace_bytes += value.bytes;  // a trace file has it as an output
    } else if (resident.is_new) {
      row->requested[value.kind] += value.bytes - value.padding;
      row->aligned_bytes += value.bytes;
    }
    row->evictions += resident.is_evicted ? 1 : 0;
    row->evicted_bytes += resident.is_evicted ? value.bytes : 0;
  }
  if (resident.stay != kUntracked) {
    Timeline::Stay& stay = timeline_.stays[resident.stay];
    stay.end_ns = timeline_.end_ns;
    stay.ends_in_eviction = resident.is_evicted && !timeline_.is_cut;
    tenancy.shape = shape_index(resident.shape);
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

void Profiler::on_run(const Recipe& recipe, bool first_run) {
  const uint32_t module_row = modules_.use(modules_.index_of(recipe.origin));
  const uint32_t op_row = ops_.use(ops_.index_of(recipe.label));
  const auto ns = static_cast<uint64_t>(recipe.cost_ns);
  for (ProfileRow* row : rows(module_row, op_row)) {
    ++(first_run ? row->runs : row->recomputations);
    (first_run ? row->compute_ns : row->recompute_ns) += ns;
    if (first_run) row->workspace_bytes += align_up(recipe.workspace_bytes);
  }
  for (size_t i = 0; i < recipe.outputs.size(); ++i) {
    const Spec* spec = recipe.task->output_spec(i);
    if (recipe.outputs[i].value == nullptr || spec == nullptr) continue;
    std::string& shape = residents_.at(recipe.outputs[i].value).shape;
    if (shape.empty()) shape = shape_text(*spec);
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
  engine_.residency().set_observer(nullptr);
  for (const Block* block = engine_.arena().lowest(); block != nullptr; block = block->above) {
    if (!block->is_hole()) on_drop(*static_cast<const Value*>(block->owner));
  }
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
  profile.policy = engine_.policy();
  profile.modules = std::move(modules.rows);
  profile.ops = std::move(ops.rows);
  profile.total = total_;
  profile.total.name = "total";
  profile.total.running_total_bytes = total_.aligned_bytes;
  profile.timeline = std::make_shared<Timeline>(std::move(timeline_));
  return profile;
}

}  // namespace remat::internal
