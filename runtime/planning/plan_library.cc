#include <remat/runtime/planning/plan_library.h>

#include <remat/base/check.h>

#include <algorithm>
#include <cmath>
#include <utility>

namespace remat::internal {
namespace {

constexpr size_t kRememberedSteps = 256;
constexpr int kMostSearches = 3;
// A rung serves steps down to this share of its load.
constexpr double kRungSpan = 0.9;
// A ladder needs many plans, and needs them soon.
constexpr double kEffortForARung = 0.15;
// A plan for a smaller relative, or for more room, leaves the rest to the score. Beyond this it does more harm than
// good.
constexpr double kMostStretch = 1.25;

// What lies outside a step varies a little from one time to the next.
bool suits(const PlanLibrary::Entry& entry, size_t room) {
  return room + entry.room / 1024 >= entry.room && room <= entry.room + entry.room / 128;
}

// Late in a step, too much has been placed and dropped to take up another plan.
bool is_early(const PlanLibrary::Entry& entry, size_t stage) { return stage <= entry.prints.size() / 8; }

double ratio(uint64_t a, uint64_t b) { return static_cast<double>(a + 1) / static_cast<double>(b + 1); }

// How many times too large a step is for the entry's plan; 1 if the plan covers it.
double stretch(const PlanLibrary::Entry& entry, size_t stage, uint64_t load, size_t room) {
  return std::max(1.0, ratio(load, entry.prints[stage].load)) *
         std::max(1.0, ratio(entry.room, room + entry.room / 1024));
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

bool PlanLibrary::Entry::is_made_for(const std::vector<Fingerprint>& so_far) const {
  return so_far.size() <= prints.size() && prints[so_far.size() - 1].exact == so_far.back().exact;
}

bool PlanLibrary::Entry::is_relative_of(const std::vector<Fingerprint>& so_far) const {
  return so_far.size() <= prints.size() && prints[so_far.size() - 1].structure == so_far.back().structure;
}

const PlanLibrary::Entry* PlanLibrary::find(const std::vector<Fingerprint>& so_far, size_t room, const Entry* current) {
  const size_t stage = so_far.size() - 1;
  const bool can_go_on = current != nullptr && current->is_relative_of(so_far);
  if (can_go_on && !is_early(*current, stage)) return current;
  if (stage == 0) collect_search();
  if (const Entry* exact = find_exact(so_far, room)) return exact;
  const Entry* relative = find_relative(so_far, room);
  return relative == nullptr && can_go_on ? current : relative;
}

const PlanLibrary::Entry* PlanLibrary::find_exact(const std::vector<Fingerprint>& so_far, size_t room) const {
  const auto likelihood = [&](const Entry& entry) {
    return std::pair(latest_ && latest_->followed_by == entry.prints.back().exact, entry.last_seen);
  };
  const Entry* best = nullptr;
  for (const std::shared_ptr<Entry>& entry : entries_) {
    const bool matches = entry->plan && is_early(*entry, so_far.size() - 1) && entry->is_made_for(so_far);
    if (matches && suits(*entry, room) && (best == nullptr || likelihood(*entry) > likelihood(*best)))
      best = entry.get();
  }
  return best;
}

// The lowest rung that covers the step, or else the one that falls least short.
const PlanLibrary::Entry* PlanLibrary::find_relative(const std::vector<Fingerprint>& so_far, size_t room) const {
  const size_t stage = so_far.size() - 1;
  const Entry* best = nullptr;
  std::pair<double, uint64_t> best_rank;
  for (const std::shared_ptr<Entry>& entry : entries_) {
    if (!entry->plan || !is_early(*entry, stage) || !entry->is_relative_of(so_far)) continue;
    const double shortfall = stretch(*entry, stage, so_far.back().load, room);
    const std::pair rank(shortfall, entry->prints.back().load);
    if (shortfall > kMostStretch || ratio(room, entry->room) > kMostStretch || (best != nullptr && rank >= best_rank))
      continue;
    best = entry.get();
    best_rank = rank;
  }
  return best;
}

void PlanLibrary::observe(const Sighting& sighting) {
  const Fingerprint whole = sighting.prints.back();
  const auto last_relative = std::find_if(recent_.rbegin(), recent_.rend(),
                                          [&](const Fingerprint& seen) { return seen.structure == whole.structure; });
  const bool is_known = last_relative != recent_.rend();
  const bool is_repeating = is_known && last_relative->exact == whole.exact;
  if (is_known) recent_.erase(std::next(last_relative).base());
  if (recent_.size() == kRememberedSteps) recent_.pop_front();
  recent_.push_back(whole);
  if (!is_known) return;

  collect_search();
  const std::shared_ptr<Entry> entry = entry_for(sighting, is_repeating);
  entry->last_seen = ++sightings_;
  if (latest_) latest_->followed_by = entry->prints.back().exact;
  latest_ = entry;
  if (!entry->is_made_for(sighting.prints)) return;
  if (!entry->plan) adopt_if_better(*entry, sighting.overhead_ns);
  // With a plan, only a run that followed it tells what a new one must beat.
  if (entry == searched_ || entry->searches >= kMostSearches || (entry->plan && !sighting.was_planned)) return;
  const double effort = is_repeating ? 1 : kEffortForARung;
  if (entry->searches > 0 && effort <= entry->effort && !costs_have_changed(*entry, sighting.step)) return;
  entry->effort = effort;
  entry->waiting = sighting.step;
  entry->overhead_to_beat_ns = sighting.overhead_ns;
  start_next_search();
}

void PlanLibrary::note_failure(const std::exception& error) {
  if (failure_) return;
  failure_ = concat("planning failed, so steps may be slower: ", error.what());
  warn(*failure_);
}

// Joining that thread would never end, and it may have held the future's lock. So neither is destroyed.
void PlanLibrary::forget_search() {
  std::construct_at(&searcher_);
  std::construct_at(&result_);
  searched_ = nullptr;
}

void PlanLibrary::clear() {
  searcher_ = {};
  result_ = {};
  searched_ = latest_ = nullptr;
  entries_.clear();
  recent_.clear();
}

// A step that has come twice in a row gets a plan of its own. Any other makes do with a rung just above it.
std::shared_ptr<PlanLibrary::Entry> PlanLibrary::entry_for(const Sighting& sighting, bool is_repeating) {
  const size_t last = sighting.prints.size() - 1;
  const uint64_t load = sighting.prints.back().load;
  std::shared_ptr<Entry> rung;
  for (const std::shared_ptr<Entry>& entry : entries_) {
    if (entry->prints.size() != sighting.prints.size() || !entry->is_relative_of(sighting.prints)) continue;
    if (entry->is_made_for(sighting.prints) && suits(*entry, sighting.room)) return entry;
    const double use = ratio(load, entry->prints[last].load) * ratio(entry->room, sighting.room);
    if (!is_repeating && stretch(*entry, last, load, sighting.room) == 1 && use >= kRungSpan) rung = entry;
  }
  if (rung) return rung;
  if (entries_.size() == kMostPlans) {
    entries_.erase(std::min_element(entries_.begin(), entries_.end(),
                                    [](const auto& a, const auto& b) { return a->last_seen < b->last_seen; }));
  }
  const std::shared_ptr<Entry>& entry = entries_.emplace_back(std::make_shared<Entry>());
  entry->prints = sighting.prints;
  entry->room = sighting.room;
  return entry;
}

std::shared_ptr<const Plan> PlanLibrary::nearest_rung(const Entry& wanted) const {
  std::shared_ptr<const Plan> nearest;
  double least_distance = INFINITY;
  for (const std::shared_ptr<Entry>& entry : entries_) {
    if (!entry->plan || entry->prints.size() != wanted.prints.size() || !entry->is_relative_of(wanted.prints)) continue;
    const double distance = std::abs(std::log(ratio(entry->prints.back().load, wanted.prints.back().load)));
    if (distance >= least_distance) continue;
    least_distance = distance;
    nearest = entry->plan;
  }
  return nearest;
}

void PlanLibrary::start_next_search() {
  if (searched_) return;
  std::shared_ptr<Entry> next;
  for (const std::shared_ptr<Entry>& entry : entries_) {
    if (entry->waiting && (!next || entry->prints.back().load > next->prints.back().load)) next = entry;
  }
  if (!next) return;
  Step step = *std::exchange(next->waiting, std::nullopt);
  ++next->searches;
  next->costs_ns.clear();
  for (const Step::Event& event : step.events) {
    if (event.is_stage()) next->costs_ns.push_back(event.cost_ns);
  }
  std::packaged_task search([make = search_, step = std::move(step), room = next->room, effort = effort_ * next->effort,
                             relative = next->effort < 1 ? nearest_rung(*next) : nullptr](const std::stop_token& stop) {
    return make(step, room, effort, stop, relative.get());
  });
  const std::shared_future<std::optional<Plan>> result = search.get_future();
  searcher_ = std::jthread(std::move(search));
  result_ = result;
  searched_ = next;
}

void PlanLibrary::collect_search() {
  if (!searched_ || result_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return;
  const std::shared_ptr<Entry> entry = std::exchange(searched_, nullptr);
  const std::shared_future<std::optional<Plan>> result = std::exchange(result_, {});
  try {
    if (const std::optional<Plan>& plan = result.get()) entry->offered = std::make_shared<Plan>(*plan);
  } catch (const std::exception& error) {
    note_failure(error);
  }
  adopt_if_better(*entry, entry->overhead_to_beat_ns);
  start_next_search();
}

}  // namespace remat::internal
