#pragma once

#include <remat/runtime/planning/packer.h>
#include <remat/runtime/planning/plan.h>
#include <remat/runtime/planning/schedule.h>

namespace remat::internal {

// A schedule's runs in order, with the blocks that they need.
class Layout {
 public:
  // The flow must outlive it.
  Layout(const Dataflow& flow, const std::vector<Recomputation>& recomputations);

  const Schedule& schedule() const { return schedule_; }
  const std::vector<Interval>& intervals() const { return intervals_; }
  // By stage, the most bytes at once.
  std::vector<size_t> levels() const;
  // By stage, how much more than at its start it will take, less what a link of that speed can send away by then.
  std::vector<size_t> coming_bytes(double ns_per_byte) const;
  Plan to_plan(const Packing& packing, size_t room) const;

 private:
  // Where an interval's offset goes in the plan: to one of a run's outputs, its workspace, or one of its fetches.
  struct Request {
    uint32_t run;
    size_t slot;
    bool is_fetch;
  };
  // An offload splits its value's first instance in two intervals.
  struct Absence {
    uint32_t first_run;
    size_t interval_after;
  };

  size_t request(Request request, int64_t bytes);
  uint32_t index_of(Recomputation run) const;
  std::vector<int64_t> levels_by_run() const;
  void describe(uint32_t index);

  const Dataflow& flow_;
  Schedule schedule_;
  std::vector<Recomputation> runs_;
  std::vector<Plan::Run> planned_;
  std::vector<size_t> interval_of_;               // each value's latest instance
  std::vector<std::optional<Absence>> absences_;  // by value
  std::vector<Interval> intervals_;
  std::vector<Request> requests_;  // by interval
};

}  // namespace remat::internal
