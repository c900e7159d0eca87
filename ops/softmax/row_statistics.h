#pragma once

#include <remat/ops/common.h>
#include <remat/ops/kernel/row.h>

#include <cfloat>

namespace remat::internal {

// Within a few units in the last place wherever the result is not negligible beside 1.
REMAT_KERNEL float exp_of_nonpositive(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * 1.44269504F));
  return result;
#else
  return expf(x);
#endif
}

// A row's log-sum-exp is peak + log_total. They are kept apart so that large logits lose no precision.
struct RowStatistics {
  float peak;
  float log_total;

  REMAT_KERNEL float log_probability(float logit) const { return logit - peak - log_total; }
  REMAT_KERNEL float probability(float logit) const { return exp_of_nonpositive(log_probability(logit)); }
};

// In one pass: the total is rescaled whenever the peak rises. The whole team calls this.
template <class Threads = Team, class T>
REMAT_KERNEL RowStatistics row_statistics(const T* logits, int64_t begin, int64_t columns) {
  float peak = -FLT_MAX;
  double total = 0;
  walk_row<Threads>(logits, begin, columns, [&](auto run, const auto& x) {
    const float old_peak = peak;
    REMAT_UNROLL
    for (int i = 0; i < run.kWidth; ++i) peak = fmaxf(peak, x[i]);
    total = total * exp_of_nonpositive(old_peak - peak) +
            sum_over(run, [&](int i) { return exp_of_nonpositive(x[i] - peak); });
  });
  const float row_peak = Threads::max(peak);
  return {row_peak, logf(Threads::sum(static_cast<float>(total) * exp_of_nonpositive(peak - row_peak)))};
}

}  // namespace remat::internal
