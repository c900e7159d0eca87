// The plans for the steps that a program repeats, and the thread that makes them.
//
// Steps of one structure are *relatives*: the same program on a longer or a shorter batch. A plan suits a smaller
// relative too, since each block fits in the place of its larger twin, though it recomputes more than that step needs.
// So when sizes vary, the library builds a ladder, and each step takes the lowest rung above it:
//
//     load     ....|......|.......|........|      rungs, about a tenth apart; the largest is searched first
//                       ^ this step follows the plan to its right
//
// The search for a new rung starts from the nearest one's recomputations.
#pragma once

#include <remat/runtime/planning/planner.h>
#include <remat/runtime/planning/step_recorder.h>

#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <thread>

namespace remat::internal {

class PlanLibrary {
 public:
  static constexpr size_t kMostPlans = 16;

  struct Entry {
    std::vector<Fingerprint> prints;  // by stage
    std::vector<double> costs_ns;     // by stage, as the last search knew them
    size_t room = 0;
    std::shared_ptr<const Plan> plan;     // null until a search beats what the step costs without
    std::shared_ptr<const Plan> offered;  // the last search's, while the step has cost no more without it
    std::optional<Step> waiting;          // for its turn to be searched
    double overhead_to_beat_ns = 0;
    double effort = 1;
    int searches = 0;
    uint64_t last_seen = 0;
    uint64_t followed_by = 0;  // the exact print of the step that came next last time

    // Each takes the stages of a step so far.
    bool is_made_for(const std::vector<Fingerprint>& so_far) const;
    bool is_relative_of(const std::vector<Fingerprint>& so_far) const;
  };

  // A step that has ended, and what recomputations and moves cost it.
  struct Sighting {
    const Step& step;
    const std::vector<Fingerprint>& prints;
    size_t room;
    double overhead_ns;
    bool was_planned;
  };

  // The best plan for a step that has begun so, and has followed `current` until now. That may be null, and so may the
  // result, which holds until the next observe().
  const Entry* find(const std::vector<Fingerprint>& so_far, size_t room, const Entry* current);
  // Starts a search the second time that a structure is seen, for each new rung, and if the ops' costs have changed.
  void observe(const Sighting& sighting);

  // Ready once the search in progress has ended; invalid if there is none.
  std::shared_future<std::optional<Plan>> search_in_progress() const { return result_; }
  void set_effort(double effort) { effort_ = effort; }
  // For tests, in place of make_plan().
  using Search = std::function<std::optional<Plan>(const Step&, size_t, double, const std::stop_token&, const Plan*)>;
  void set_search(Search search) {
    search_ = std::move(search);
    failure_.reset();
  }
  void clear();
  // For the child of a fork, where the search's thread does not exist.
  void forget_search();

  // Planning is never a reason for an op to fail. The first failure is a warning, and a note for the statistics.
  void note_failure(const std::exception& error);
  const std::optional<std::string>& failure() const { return failure_; }

 private:
  const Entry* find_exact(const std::vector<Fingerprint>& so_far, size_t room) const;
  const Entry* find_relative(const std::vector<Fingerprint>& so_far, size_t room) const;
  std::shared_ptr<Entry> entry_for(const Sighting& sighting, bool is_repeating);
  std::shared_ptr<const Plan> nearest_rung(const Entry& wanted) const;
  void start_next_search();
  void collect_search();

  std::deque<Fingerprint> recent_;  // of whole steps
  std::vector<std::shared_ptr<Entry>> entries_;
  std::shared_ptr<Entry> latest_;
  uint64_t sightings_ = 0;
  double effort_ = 1;
  Search search_ = make_plan;
  std::optional<std::string> failure_;

  std::shared_ptr<Entry> searched_;
  std::shared_future<std::optional<Plan>> result_;
  std::jthread searcher_;
};

}  // namespace remat::internal
