// A choice of recomputations, with its cost and its memory kept up to date as it is edited.
//
// Each run of an op makes a new instance of its outputs, which is resident until its last use before the op's next
// run. An edit so changes what a few runs free, and the memory is a prefix sum over runs, summed by stage and by block.
#pragma once

#include <absl/container/inlined_vector.h>

#include <remat/runtime/planning/dataflow.h>

#include <optional>

namespace remat::internal {

class Schedule {
 public:
  // An op's first run is {op, op}. Runs are ordered as they execute.
  using Run = Recomputation;

  explicit Schedule(const Dataflow& flow);

  bool contains(Run run) const;
  void add(Run run);
  void remove(Run run);

  // In order.
  std::span<const Run> runs_of(uint32_t op) const { return runs_[op]; }
  std::span<const Run> uses_of(uint32_t value) const { return uses_[value]; }
  std::optional<Run> run_before(uint32_t op, Run position) const;
  std::optional<Run> run_after(uint32_t op, Run position) const;
  // The run after which the instance of `value` that was made last at or before `position` is dropped.
  Run end_of_instance(uint32_t value, Run position) const;
  // Whether the run writes its first output over the input that it replaces, which nothing reads afterwards.
  bool is_in_place(Run run) const;
  // Whether anything reads the run's outputs.
  bool is_useful(Run run) const;

  // In no order.
  const std::vector<Run>& recomputations() const { return recomputations_; }
  double cost_ns() const { return cost_ns_; }
  // The bytes above `limit` at the peak of each block of stages, summed.
  int64_t excess(int64_t limit);
  int64_t peak();
  // Grows with the time that edits and sums have taken, and repeats exactly.
  uint64_t work() const { return work_; }

 private:
  struct Slot {
    uint32_t op;
    uint32_t index;  // in recomputations_
    int64_t freed = 0;
  };
  struct Profile {
    int64_t net = 0;
    int64_t peak = 0;
    bool stale = false;

    void append(int64_t its_net, int64_t its_peak) {
      peak = std::max(peak, net + its_peak);
      net += its_net;
    }
  };
  using Runs = absl::InlinedVector<Run, 4>;

  Slot& slot(Run run);
  void free_after(Run run, int64_t bytes);
  void mark_stale(uint32_t stage);
  template <class Edit>
  void edit_uses(uint32_t value, Run use, Edit edit);
  void split_outputs(Run run, int sign);
  void refresh();

  const Dataflow& flow_;
  std::vector<int64_t> output_bytes_;
  std::vector<Runs> runs_;
  std::vector<Runs> uses_;
  std::vector<absl::InlinedVector<Slot, 2>> slots_;  // by stage
  std::vector<Run> recomputations_;
  double cost_ns_ = 0;
  size_t block_size_;
  std::vector<Profile> stages_;
  std::vector<Profile> blocks_;
  std::vector<uint32_t> stale_stages_;
  uint64_t work_ = 0;
};

}  // namespace remat::internal
