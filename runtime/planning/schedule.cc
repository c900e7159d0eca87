#include <remat/runtime/planning/schedule.h>

#include <algorithm>
#include <cmath>
#include <utility>

namespace remat::internal {
namespace {

constexpr uint64_t kWorkPerEdit = 150;

template <class Runs>
auto first_not_before(Runs& runs, Recomputation position) {
  return std::lower_bound(runs.begin(), runs.end(), position);
}

}  // namespace

Schedule::Schedule(const Dataflow& flow)
    : flow_(flow),
      output_bytes_(flow.ops.size()),
      runs_(flow.ops.size()),
      uses_(flow.values.size()),
      slots_(flow.ops.size()),
      block_size_(1 + static_cast<size_t>(std::sqrt(static_cast<double>(flow.ops.size())) / 2)),
      stages_(flow.ops.size()),
      blocks_(flow.ops.size() / block_size_ + 1) {
  for (uint32_t op = 0; op < flow.ops.size(); ++op) {
    runs_[op].push_back({op, op});
    slots_[op].push_back({op, 0});
    mark_stale(op);
    for (const uint32_t input : flow.ops[op].inputs) uses_[input].push_back({op, op});
    for (const uint32_t output : flow.ops[op].outputs) output_bytes_[op] += flow.values[output].bytes;
  }
  for (const Offload& offload : flow.offloads) {
    // It counts as held throughout, and its room as given back meanwhile.
    const Run back{offload.back_at, offload.back_at};
    uses_[offload.value].insert(first_not_before(uses_[offload.value], back), back);
    free_after({offload.away_from - 1, offload.away_from - 1}, flow.values[offload.value].bytes);
    free_after({offload.back_at - 1, offload.back_at - 1}, -flow.values[offload.value].bytes);
  }
  for (uint32_t value = 0; value < flow.values.size(); ++value) {
    const Dataflow::Value& facts = flow.values[value];
    if (facts.bytes == 0) continue;
    if (const Run needed{facts.needed_at, facts.needed_at}; facts.needed_at != Step::kNever) {
      uses_[value].insert(first_not_before(uses_[value], needed), needed);
    }
    free_after(end_of_instance(value, {facts.producer, facts.producer}), facts.bytes);
  }
}

bool Schedule::contains(Run run) const { return std::binary_search(runs_[run.op].begin(), runs_[run.op].end(), run); }

std::optional<Schedule::Run> Schedule::run_before(uint32_t op, Run position) const {
  const auto found = first_not_before(runs_[op], position);
  return found == runs_[op].begin() ? std::nullopt : std::optional(*(found - 1));
}

std::optional<Schedule::Run> Schedule::run_after(uint32_t op, Run position) const {
  const auto* found = std::upper_bound(runs_[op].begin(), runs_[op].end(), position);
  return found == runs_[op].end() ? std::nullopt : std::optional(*found);
}

Schedule::Run Schedule::end_of_instance(uint32_t value, Run position) const {
  const Runs& runs = runs_[flow_.values[value].producer];
  const Runs& uses = uses_[value];
  const auto* next = std::upper_bound(runs.begin(), runs.end(), position);
  const auto* past = next == runs.end() ? uses.end() : first_not_before(uses, *next);
  return past == uses.begin() ? *(next - 1) : std::max(*(next - 1), *(past - 1));
}

bool Schedule::is_in_place(Run run) const {
  const uint32_t old = flow_.ops[run.op].overwritten;
  return old != Step::kNever && end_of_instance(old, run) == run &&
         (flow_.pressure == Step::Pressure::kFits || flow_.ops[flow_.values[old].producer].can_run_again_at(run.stage));
}

bool Schedule::is_useful(Run run) const {
  const std::vector<uint32_t>& outputs = flow_.ops[run.op].outputs;
  return std::any_of(outputs.begin(), outputs.end(),
                     [&](uint32_t value) { return end_of_instance(value, run) != run; });
}

template <class Edit>
void Schedule::edit_uses(uint32_t value, Run use, Edit edit) {
  const Run old_end = end_of_instance(value, use);
  edit(uses_[value], first_not_before(uses_[value], use));
  if (use < old_end) return;
  free_after(old_end, -flow_.values[value].bytes);
  free_after(end_of_instance(value, use), flow_.values[value].bytes);
}

// With the run in place, counts (or with sign -1, discounts) the one more end that each output has because of it.
void Schedule::split_outputs(Run run, int sign) {
  const Run previous = *run_before(run.op, run);
  for (const uint32_t value : flow_.ops[run.op].outputs) {
    const bool is_read = end_of_instance(value, run) != run;
    free_after(is_read ? end_of_instance(value, previous) : run, sign * flow_.values[value].bytes);
  }
}

void Schedule::add(Run run) {
  auto& slots = slots_[run.stage];
  slots.insert(std::find_if(slots.begin(), slots.end(), [&](const Slot& other) { return other.op > run.op; }),
               {run.op, static_cast<uint32_t>(recomputations_.size())});
  recomputations_.push_back(run);
  runs_[run.op].insert(first_not_before(runs_[run.op], run), run);
  mark_stale(run.stage);
  split_outputs(run, 1);
  for (const uint32_t input : flow_.ops[run.op].inputs) {
    edit_uses(input, run, [&](Runs& uses, auto at) { uses.insert(at, run); });
  }
  cost_ns_ += flow_.cost_ns(run);
  work_ += kWorkPerEdit + slots.size();
}

void Schedule::remove(Run run) {
  for (const uint32_t input : flow_.ops[run.op].inputs) {
    edit_uses(input, run, [](Runs& uses, auto at) { uses.erase(at); });
  }
  split_outputs(run, -1);
  runs_[run.op].erase(first_not_before(runs_[run.op], run));
  Slot& removed = slot(run);
  slot(recomputations_.back()).index = removed.index;
  recomputations_[removed.index] = recomputations_.back();
  recomputations_.pop_back();
  slots_[run.stage].erase(&removed);
  mark_stale(run.stage);
  cost_ns_ -= flow_.cost_ns(run);
  work_ += kWorkPerEdit + slots_[run.stage].size();
}

Schedule::Slot& Schedule::slot(Run run) {
  auto& slots = slots_[run.stage];
  return *std::lower_bound(slots.begin(), slots.end(), run.op, [](const Slot& a, uint32_t op) { return a.op < op; });
}

void Schedule::free_after(Run run, int64_t bytes) {
  slot(run).freed += bytes;
  mark_stale(run.stage);
}

void Schedule::mark_stale(uint32_t stage) {
  if (!std::exchange(stages_[stage].stale, true)) stale_stages_.push_back(stage);
}

void Schedule::refresh() {
  for (const uint32_t stage : stale_stages_) {
    Profile profile;
    for (const Slot& run : slots_[stage]) {
      const Dataflow::Op& op = flow_.ops[run.op];
      const int64_t reused = is_in_place({stage, run.op}) ? flow_.values[op.overwritten].bytes : 0;
      profile.append(output_bytes_[run.op] - run.freed, output_bytes_[run.op] - reused + op.workspace_bytes);
    }
    stages_[stage] = profile;
    blocks_[stage / block_size_].stale = true;
    work_ += 10 + 2 * slots_[stage].size();
  }
  for (const uint32_t stage : stale_stages_) {
    const size_t block = stage / block_size_;
    if (!blocks_[block].stale) continue;
    Profile profile;
    const size_t end = std::min(stages_.size(), (block + 1) * block_size_);
    for (size_t i = block * block_size_; i < end; ++i) profile.append(stages_[i].net, stages_[i].peak);
    blocks_[block] = profile;
    work_ += block_size_;
  }
  stale_stages_.clear();
}

int64_t Schedule::excess(int64_t limit) {
  refresh();
  int64_t resident = 0;
  int64_t total = 0;
  for (const Profile& block : blocks_) {
    total += std::max<int64_t>(resident + block.peak - limit, 0);
    resident += block.net;
  }
  work_ += blocks_.size();
  return total;
}

int64_t Schedule::peak() {
  refresh();
  Profile whole;
  for (const Profile& block : blocks_) whole.append(block.net, block.peak);
  return whole.peak;
}

}  // namespace remat::internal
