#include <remat/runtime/engine/thrash_guard.h>

#include <remat/base/check.h>

#include <algorithm>

namespace remat::internal {
namespace {

// A healthy run recomputes a value a few times at most for one op. Far more means that the cost is exponential.
constexpr uint64_t kRecomputationsPerRecipe = 4;
constexpr uint64_t kSmallestRecomputeLimit = 1000;
constexpr uint64_t kRecomputationsAllowed = 32;
constexpr uint64_t kLargestOverdraft = 8;  // times the limit

// In steps of a walk over the lineage, which take 10 to 30 ns each. The largest overdraft grows with the time that the
// kernels have taken, so a small job fails at once, and a large model may take about a second over a hard moment.
constexpr uint64_t kWorkAllowed = 8192;
constexpr uint64_t kWorkPerRecomputation = 32;
constexpr double kWorkPerKernelNs = 0.25;
constexpr double kLeastWorkLimit = 4e6;
constexpr double kMostWorkLimit = 64e6;

}  // namespace

void ThrashGuard::begin_op(double kernel_ns) {
  recompute_limit_ = chosen_limit_ != 0
                         ? chosen_limit_
                         : std::max(kSmallestRecomputeLimit, kRecomputationsPerRecipe * lineage_.recipe_count());
  recomputations_ = 0;
  recomputations_overdrawn_ -= std::min(recomputations_overdrawn_, kRecomputationsAllowed);
  // A long rebuild that the recompute limit allows must not be cut short, so that limit raises this one.
  work_limit_ = std::min(kLeastWorkLimit + kWorkPerKernelNs * kernel_ns, kMostWorkLimit) +
                2 * kWorkPerRecomputation * static_cast<double>(recompute_limit_);
  allow_work();
}

void ThrashGuard::allow_work() { work_paid_ = std::min(work_paid_ + kWorkAllowed, lineage_.work()); }

// One large request may need thousands of small victims. Outside a rebuild that cannot go on for long, as each is one
// value fewer.
void ThrashGuard::count_victim() {
  if (recomputations_ == 0) allow_work();
}

void ThrashGuard::count_recomputation() {
  ++recomputations_;
  ++recomputations_overdrawn_;
  lineage_.count_work(kWorkPerRecomputation);
}

bool ThrashGuard::recomputed_too_much() const {
  return recomputations_ > recompute_limit_ || recomputations_overdrawn_ / kLargestOverdraft > recompute_limit_;
}

std::string ThrashGuard::complaint() const {
  const std::string cause =
      recomputations_ > recompute_limit_ ? concat("one op needs more than ", recompute_limit_, " recomputations")
      : recomputed_too_much()
          ? concat("recent ops needed more than ", kLargestOverdraft * recompute_limit_, " recomputations")
          : "recent ops took too long to find what to evict";
  return concat("recomputation has run away: ", cause, " (see set_recompute_limit)");
}

void ThrashGuard::start_afresh() {
  if (has_tripped()) ++times_tripped_;
  recomputations_ = recomputations_overdrawn_ = 0;
  work_paid_ = lineage_.work();
}

}  // namespace remat::internal
