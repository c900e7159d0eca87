// When to give up. A budget that is too small seldom leaves nothing to evict: more often the engine could go on
// choosing victims and recomputing them for hours. So both are counted, and past a limit the op throws OutOfMemory.
//
// Each op or read brings an allowance. What it uses beyond that is an overdraft, which later allowances pay back, and
// the limits apply to the overdraft: many ops that each stay under a limit cannot crawl either.
#pragma once

#include <remat/allocator/score.h>
#include <remat/runtime/engine/lineage.h>

#include <cstdint>
#include <string>

namespace remat::internal {

class ThrashGuard {
 public:
  explicit ThrashGuard(Lineage& lineage) : lineage_(lineage) {}

  // The most recomputations that one op or read may cause; 0 for a limit that follows the lineage's size.
  void set_recompute_limit(uint64_t limit) { chosen_limit_ = limit; }

  // Takes the time of all the kernels so far.
  void begin_op(double kernel_ns);
  void count_recomputation();
  void count_victim();
  // That much of the lineage's work was for something that the program did not need.
  void excuse(uint64_t work) { work_paid_ += work; }
  bool has_tripped() const { return recomputed_too_much() || searched_too_long(); }
  bool searched_too_long() const { return static_cast<double>(lineage_.work() - work_paid_) > work_limit_; }
  // Which limit was passed.
  std::string complaint() const;
  // The program has been told, and may go on with something smaller.
  void start_afresh();
  // How often it had tripped by then.
  uint64_t times_tripped() const { return times_tripped_; }

 private:
  void allow_work();
  bool recomputed_too_much() const;

  Lineage& lineage_;
  uint64_t chosen_limit_ = 0;
  uint64_t recompute_limit_ = 0;  // for this op
  uint64_t recomputations_ = 0;   // of this op
  uint64_t recomputations_overdrawn_ = 0;
  double work_limit_ = kInfinity;
  uint64_t work_paid_ = 0;  // the lineage's work beyond this is overdrawn
  uint64_t times_tripped_ = 0;
};

}  // namespace remat::internal
