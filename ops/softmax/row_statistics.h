#pragma once

#include <remat/ops/common.h>
#include <remat/ops/kernel/launch.h>

namespace remat::internal {

// A row's log-sum-exp is peak + log_total. They are kept apart so that large logits lose no precision.
struct RowStatistics {
  float peak;
  float log_total;

  REMAT_KERNEL float log_probability(float logit) const { return logit - peak - log_total; }
};

// The whole Team calls these.
template <class Term>
REMAT_KERNEL float row_sum(int64_t columns, Term term) {
  double total = 0;
  for (int64_t i = Team::lane(); i < columns; i += Team::size()) total += term(i);
  return static_cast<float>(Team::sum(total));
}

template <class T>
REMAT_KERNEL RowStatistics row_statistics(const T* row, int64_t columns) {
  float peak = -INFINITY;
  for (int64_t i = Team::lane(); i < columns; i += Team::size()) peak = fmaxf(peak, widen(row[i]));
  peak = Team::max(peak);
  return {peak, logf(row_sum(columns, [&](int64_t i) { return expf(widen(row[i]) - peak); }))};
}

// Dense, with `axis` innermost and the other dimensions in their logical order.
inline Spec rows_along(const Dims& sizes, size_t axis, DType dtype) {
  Spec order{dtype, sizes, filled(sizes.size(), 2)};
  order.strides[axis] = 1;
  return dense_like(order, dtype);
}

}  // namespace remat::internal
