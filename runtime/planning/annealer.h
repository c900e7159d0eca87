#pragma once

#include <remat/runtime/planning/schedule.h>

#include <stop_token>

namespace remat::internal {

// Searches for the cheapest recomputations that keep a step within a limit, by simulated annealing. Memory above the
// limit is not forbidden but priced, and the price follows the search so as to hold it near the limit.
class Annealer {
 public:
  struct Result {
    std::vector<Recomputation> recomputations;
    double cost_ns;
    int64_t peak_bytes;
  };

  // `start` has no run twice, and may be above any limit.
  Annealer(const StepGraph& graph, const std::vector<Recomputation>& start, uint64_t seed);

  // Goes on from the last result. `heat`, from 0 to 1, is how much of that it may undo. The same calls give the same
  // results. Nothing if no schedule within the limit was found.
  std::optional<Result> search(int64_t limit, uint64_t work, double heat, const std::stop_token& stop);

 private:
  using Run = Schedule::Run;
  struct Edit {
    Run run;
    bool added;
  };

  uint32_t below(size_t bound);
  double uniform();

  void propose();
  void cut(uint32_t value);
  void recompute_with_ancestors(Run run);
  void cut_near(uint32_t op);
  void shift(Run run);
  void add(Run run);
  void remove(Run run);
  void prune();
  void undo();
  void return_to(const Result& result);

  const StepGraph& graph_;
  Schedule schedule_;
  std::vector<uint32_t> cuttable_;  // values to draw from; large ones appear more often
  double typical_cost_ns_ = 0;
  double price_per_byte_ = 0;
  uint64_t random_;
  std::vector<Edit> edits_;
  std::vector<Run> suspects_;  // runs that may have become useless
  std::vector<uint32_t> pending_;
};

}  // namespace remat::internal
