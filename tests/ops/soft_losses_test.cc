// The op table has the ordinary values; these are the extreme ones.
#include <cmath>

#include "support/device_test.h"

namespace remat::testing {
namespace {

using SoftLosses = DeviceTest;
ON_BOTH_DEVICES(SoftLosses);

TEST_P(SoftLosses, StayFiniteAtCertainty) {
  const Tensor logits = on_remat({-200, 0, 200}).requires_grad_();
  const Tensor losses = binary_cross_entropy_with_logits(logits, on_remat({1, 1, 1}), {}, {}, Reduction::None);
  losses.sum().backward();
  EXPECT_LT(relative_error(losses, tensor({200.0, std::log(2), 0.0})), 1e-7);
  EXPECT_EQ(floats(logits.grad()), (Floats{-1, -0.5, 0}));

  const Tensor certain = on_remat({0, 1}).requires_grad_();
  const Tensor bounded = binary_cross_entropy(certain, on_remat({1, 1}), {}, Reduction::None);
  bounded.sum().backward();
  EXPECT_EQ(floats(bounded), (Floats{100, 0}));
  EXPECT_LT(relative_error(certain.grad(), tensor({-1e12, 0.0})), 1e-6);
  EXPECT_EQ(kl_div(on_remat({-3, -2}), on_remat({0, 1}), {KLDivReduction::Sum}).item<float>(), 2);
}

TEST_P(SoftLosses, LogSumExpTakesInfinitiesAndNothing) {
  const Tensor rows = on_remat({-INFINITY, -INFINITY, INFINITY, 1, -INFINITY, 500}).view({3, 2});
  EXPECT_EQ(floats(rows.logsumexp(1)), (Floats{-INFINITY, INFINITY, 500}));
  EXPECT_EQ(floats(rows.slice(1, 0, 0).logsumexp(1)), Floats(3, -INFINITY));
  EXPECT_EQ(rows[2].logsumexp({}, true).sizes(), Dims{1});
  EXPECT_ERROR(rows.logsumexp(2), "logsumexp");
}

TEST_P(SoftLosses, MistakesAreNamed) {
  const Tensor pair = on_remat({0.5, 0.5});
  EXPECT_ERROR(binary_cross_entropy(pair, pair.unsqueeze(1)), "binary_cross_entropy", "[2]", "[2, 1]");
  EXPECT_ERROR(binary_cross_entropy_with_logits(pair, pair, {}, on_remat({1, 2, 3})), "pos_weight", "[3]");
  EXPECT_ERROR(cross_entropy(pair, pair, {.ignore_index = 0}), "ignore_index");
}

}  // namespace
}  // namespace remat::testing
