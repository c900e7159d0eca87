// Searches for the cheapest recomputations that keep a step within a limit.
//
// Picture each value as a bar, from the op that makes it to the last that reads it. The memory at an op is the height
// of the bars above it. A recomputation *cuts* a bar: the value leaves after one use and is made again for the next.
//
//     op      0 1 2 3 4 5              op      0 1 2 3 4 0'5
//     a       ===========              a       =====     ===        op 0 runs again before op 5
//     b         =======       cut a    b         =======
//     c           ===         ---->    c           ===
//     d             ===                d             ===
//     e               ===              e               =====
//     f                 =              f                   =
//     height  1 2 3 4 4 3              height  1 2 3 3 3 2 3
//
// A cut costs its op's time, and stretches the bars of that op's inputs unless they are recomputed too. So cuts help
// and hinder each other, and the best set cannot be built by taking the best one at a time.
//
// Hence simulated annealing. Each proposal is a small edit: cut a bar, undo a cut, swap one cut for another, or
// recompute a little earlier. An edit that makes things better is kept. A worse one is kept by chance, less and less
// often as the search cools, which lets it climb out of a poor choice early on.
//
// Memory above the limit is priced, not forbidden, because the way from one good schedule to a better one usually leads
// through some that do not fit. The price rises while the search is above the limit and falls while it is below, which
// holds it at the edge, where the best schedules lie. Only those within the limit are remembered.
#pragma once

#include <remat/runtime/planning/schedule.h>

#include <stop_token>

namespace remat::internal {

class Annealer {
 public:
  struct Result {
    std::vector<Recomputation> recomputations;
    double cost_ns;
    int64_t peak_bytes;
  };

  // `start` has no run twice, and may be above any limit.
  Annealer(const Dataflow& flow, const std::vector<Recomputation>& start, uint64_t seed);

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

  const Dataflow& flow_;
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
