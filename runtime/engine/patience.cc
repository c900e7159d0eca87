#include <remat/runtime/engine/patience.h>

#include <remat/device/check.h>

#include <algorithm>
#include <cstdlib>
#include <cstdio>

namespace remat::internal {
namespace {

// A healthy run recomputes a value a few times at most for one op. Far more means that the cost is exponential.
constexpr uint64_t kRecomputationsPerRecipe = 4;
constexpr uint64_t kSmallestRecomputeLimit = 1000;
constexpr uint64_t kRecomputationsAllowed = 32;
constexpr uint64_t kLargestOverdraft = 8;  // times the limit

// In steps of a walk over the lineage, which take about 10 ns each.
const uint64_t kWorkAllowed = getenv("WA") ? atoll(getenv("WA")) : 8192;
const uint64_t kLargestWorkOverdraft = getenv("WO") ? atoll(getenv("WO")) : 30'000'000;
constexpr uint64_t kWorkPerRecomputation = 32;
struct Dbg { uint64_t most = 0, last = 0, op = 0; ~Dbg() { if (getenv("WA")) fprintf(stderr, "most overdraft %lu op %lu\n", most, op); } } dbg;

}  // namespace

void Patience::begin_op() {
  recompute_limit_ = chosen_limit_ != 0
                         ? chosen_limit_
                         : std::max(kSmallestRecomputeLimit, kRecomputationsPerRecipe * lineage_.recipe_count());
  recomputations_ = 0;
  recomputations_overdrawn_ -= std::min(recomputations_overdrawn_, kRecomputationsAllowed);
  if (lineage_.work() > dbg.last) dbg.op = std::max(dbg.op, lineage_.work() - dbg.last);
  dbg.last = lineage_.work();
  dbg.most = std::max(dbg.most, lineage_.work() - work_paid_);
  work_paid_ = std::min(work_paid_ + kWorkAllowed, lineage_.work());
}

void Patience::count_recomputation() {
  ++recomputations_;
  ++recomputations_overdrawn_;
  lineage_.count_work(kWorkPerRecomputation);
}

bool Patience::recomputed_too_much() const {
  return recomputations_ > recompute_limit_ || recomputations_overdrawn_ / kLargestOverdraft > recompute_limit_;
}

// A long rebuild that the recompute limit allows must not be cut short, so that limit raises this one.
bool Patience::searched_too_long() const {
  const uint64_t overdrawn = lineage_.work() - work_paid_;
  return overdrawn > kLargestWorkOverdraft &&
         (overdrawn - kLargestWorkOverdraft) / (2 * kWorkPerRecomputation) > recompute_limit_;
}

std::string Patience::complaint() const {
  const std::string cause =
      recomputations_ > recompute_limit_ ? concat("one op needs more than ", recompute_limit_, " recomputations")
      : recomputed_too_much() ? concat("recent ops needed more than ", kLargestOverdraft * recompute_limit_,
                                       " recomputations")
                              : "recent ops took too long to find what to evict";
  return concat("recomputation has run away: ", cause, " (see set_recompute_limit)");
}

void Patience::start_afresh() {
  recomputations_ = recomputations_overdrawn_ = 0;
  work_paid_ = lineage_.work();
}

}  // namespace remat::internal
