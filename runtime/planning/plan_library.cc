#include <remat/runtime/planning/plan_library.h>

#include <remat/runtime/planning/planner.h>

#include <algorithm>
#include <cmath>
#include <utility>

namespace remat::internal {
namespace {

constexpr size_t kRememberedSteps = 256;
constexpr int kMostSearches = 3;

// What lies outside a step varies a little from one time to the next.
bool suits(const PlanLibrary::Entry& entry, size_t room) {
  return room + entry.room / 1024 >= entry.room && room <= entry.room + entry.room / 128;
}

// Early costs come from a model, and timings replace them over the first steps.
bool costs_have_changed(const PlanLibrary::Entry& entry, const Step& step) {
  double total = 0;
  double change = 0;
  auto known = entry.costs_ns.begin();
  for (const Step::Event& event : step.events) {
    if (!event.is_stage()) continue;
    total += event.cost_ns;
    change += std::abs(event.cost_ns - *known++);
  }
  return change > total / 10;
}

void adopt_if_better(PlanLibrary::Entry& entry, double overhead_ns) {
  if (entry.offered && entry.offered->overhead_ns < overhead_ns) entry.plan = std::exchange(entry.offered, nullptr);
}

}  // namespace

const PlanLibrary::Entry* PlanLibrary::find(const std::vector<uint64_t>& hashes, size_t room) {
  collect_search();
  const size_t stage = hashes.size() - 1;
  const auto likelihood = [&](const Entry& entry) {
    return std::pair(latest_ && latest_->followed_by == entry.hashes.back(), entry.last_seen);
  };
  const Entry* best = nullptr;
  for (const std::shared_ptr<Entry>& entry : entries_) {
    // Late in a step, too much has been placed and dropped some other way.
    const bool matches = entry->plan && stage <= entry->hashes.size() / 8 && entry->hashes[stage] == hashes.back();
    if (matches && suits(*entry, room) && (best == nullptr || likelihood(*entry) > likelihood(*best)))
      best = entry.get();
  }
  return best;
}

void PlanLibrary::observe(const Sighting& sighting) {
  if (sighting.overhead_ns == 0 && !sighting.was_planned) return;
  if (!seen_before(sighting.hashes.back())) return;
  collect_search();
  const std::shared_ptr<Entry> entry = entry_for(sighting);
  entry->last_seen = ++sightings_;
  if (latest_) latest_->followed_by = sighting.hashes.back();
  latest_ = entry;
  if (!entry->plan) adopt_if_better(*entry, sighting.overhead_ns);
  // With a plan, only a run that followed it tells what a new one must beat.
  if (searched_ || entry->searches >= kMostSearches || (entry->plan && !sighting.was_planned)) return;
  if (entry->searches == 0 || costs_have_changed(*entry, sighting.step)) start_search(entry, sighting);
}

void PlanLibrary::clear() {
  searcher_ = {};
  result_ = {};
  searched_ = latest_ = nullptr;
  entries_.clear();
  recent_hashes_.clear();
}

bool PlanLibrary::seen_before(uint64_t hash) {
  if (std::find(recent_hashes_.begin(), recent_hashes_.end(), hash) != recent_hashes_.end()) return true;
  if (recent_hashes_.size() == kRememberedSteps) recent_hashes_.pop_front();
  recent_hashes_.push_back(hash);
  return false;
}

std::shared_ptr<PlanLibrary::Entry> PlanLibrary::entry_for(const Sighting& sighting) {
  for (const std::shared_ptr<Entry>& entry : entries_) {
    if (entry->hashes == sighting.hashes && suits(*entry, sighting.room)) return entry;
  }
  if (entries_.size() == kMostPlans) {
    entries_.erase(std::min_element(entries_.begin(), entries_.end(),
                                    [](const auto& a, const auto& b) { return a->last_seen < b->last_seen; }));
  }
  const std::shared_ptr<Entry>& entry = entries_.emplace_back(std::make_shared<Entry>());
  entry->hashes = sighting.hashes;
  entry->room = sighting.room;
  return entry;
}

void PlanLibrary::start_search(const std::shared_ptr<Entry>& entry, const Sighting& sighting) {
  ++entry->searches;
  entry->costs_ns.clear();
  for (const Step::Event& event : sighting.step.events) {
    if (event.is_stage()) entry->costs_ns.push_back(event.cost_ns);
  }
  std::packaged_task search([step = sighting.step, room = entry->room, effort = effort_](const std::stop_token& stop) {
    return make_plan(step, room, effort, stop);
  });
  const std::shared_future<std::optional<Plan>> result = search.get_future();
  searcher_ = std::jthread(std::move(search));
  result_ = result;
  searched_ = entry;
  overhead_to_beat_ns_ = sighting.overhead_ns;
}

void PlanLibrary::collect_search() {
  if (!searched_ || result_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return;
  const std::shared_ptr<Entry> entry = std::exchange(searched_, nullptr);
  const std::shared_future<std::optional<Plan>> result = std::exchange(result_, {});
  const std::optional<Plan>& plan = result.get();
  if (plan) entry->offered = std::make_shared<Plan>(*plan);
  adopt_if_better(*entry, overhead_to_beat_ns_);
}

}  // namespace remat::internal
