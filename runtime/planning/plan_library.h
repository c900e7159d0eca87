#pragma once

#include <remat/runtime/planning/plan.h>
#include <remat/runtime/planning/step.h>

#include <deque>
#include <future>
#include <memory>
#include <optional>
#include <thread>

namespace remat::internal {

// The plans for the steps that a program repeats, and the thread that makes them.
class PlanLibrary {
 public:
  static constexpr size_t kMostPlans = 16;

  struct Entry {
    std::vector<uint64_t> hashes;  // by stage
    std::vector<double> costs_ns;  // by stage, as the last search knew them
    size_t room = 0;
    std::shared_ptr<const Plan> plan;     // null until a search beats what the step costs without
    std::shared_ptr<const Plan> offered;  // the last search's, while the step has cost no more without it
    int searches = 0;
    uint64_t last_seen = 0;
    uint64_t followed_by = 0;  // the hash of the step that came next last time
  };

  // A step that has ended, and what recomputations and moves cost it.
  struct Sighting {
    const Step& step;
    const std::vector<uint64_t>& hashes;
    size_t room;
    double overhead_ns;
    bool was_planned;
  };

  // The likeliest plan whose stages so far are these. The pointer holds until the next observe().
  const Entry* find(const std::vector<uint64_t>& hashes, size_t room);
  // Starts a search the second time that a step is seen, and again if its ops' costs have changed.
  void observe(const Sighting& sighting);

  // Ready once the search in progress has ended; invalid if there is none.
  std::shared_future<std::optional<Plan>> search_in_progress() const { return result_; }
  void set_effort(double effort) { effort_ = effort; }
  void clear();

 private:
  bool seen_before(uint64_t hash);
  std::shared_ptr<Entry> entry_for(const Sighting& sighting);
  void start_search(const std::shared_ptr<Entry>& entry, const Sighting& sighting);
  void collect_search();

  std::deque<uint64_t> recent_hashes_;
  std::vector<std::shared_ptr<Entry>> entries_;
  std::shared_ptr<Entry> latest_;
  uint64_t sightings_ = 0;
  double effort_ = 1;

  std::shared_ptr<Entry> searched_;
  double overhead_to_beat_ns_ = 0;
  std::shared_future<std::optional<Plan>> result_;
  std::jthread searcher_;
};

}  // namespace remat::internal
