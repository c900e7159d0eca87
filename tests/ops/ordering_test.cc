// What the table of cases cannot show of sorting, scattering, running sums and drawing by weights.
#include <cmath>

#include "support/device_test.h"

namespace remat::testing {
namespace {

using Indices = std::vector<int64_t>;
Indices indices_in(const Tensor& tensor) { return tensor.to_vector<int64_t>(); }

class Ordering : public DeviceTest {};
ON_BOTH_DEVICES(Ordering);

TEST_P(Ordering, NanIsLargestAndTheZerosAreEqual) {
  for (const DType dtype : {kFloat32, kBFloat16}) {
    const Tensor x = on_remat({-NAN, 0, INFINITY, -0.F, -INFINITY, NAN, -1, 1e-30F}).to(dtype);
    EXPECT_EQ(indices_in(x.argsort()), (Indices{4, 6, 1, 3, 7, 2, 0, 5}));
    EXPECT_EQ(indices_in(std::get<1>(x.topk(6))), (Indices{0, 5, 2, 7, 1, 3}));
  }
  EXPECT_EQ(indices_in(tensor({INT64_MAX, INT64_MIN, int64_t{1} << 32U, int64_t{1}}).to(remat).argsort()),
            (Indices{1, 3, 2, 0}));
  EXPECT_EQ(floats(std::get<0>(tensor({true, false}).to(remat).sort())), (Floats{0, 1}));
  EXPECT_EQ(floats(std::get<0>(on_remat({3}).squeeze().sort())), Floats{3});
}

TEST_P(Ordering, ManyRowsShareABoundedWorkspace) {
  constexpr int64_t kColumns = 400'000;
  const Tensor peaks = tensor({7, 399'999, 0, 123'456, 9}).to(plain).unsqueeze(1);
  const Tensor x = zeros({5, kColumns}, {.device = plain}).scatter(1, peaks, 1);
  set_budget(plain, x.nbytes() + 48 * kMiB);
  EXPECT_EQ(indices_in(std::get<1>(x.topk(2))), (Indices{7, 0, 399'999, 0, 0, 1, 123'456, 0, 9, 0}));
}

TEST_P(Ordering, TheLastOfRepeatedIndicesWins) {
  const Tensor index = tensor({1, 0, 1, 1}).to(remat);
  EXPECT_EQ(floats(on_remat({9, 9, 9}).scatter(0, index, on_remat({1, 2, 3, 4}))), (Floats{2, 4, 9}));
  EXPECT_EQ(floats(zeros(3, {.dtype = kBool, .device = remat}).scatter_(0, index, true)), (Floats{1, 1, 0}));
}

TEST_P(Ordering, ARunningSumKeepsItsDigits) {
  const Tensor sums = ones(3000, {.dtype = kBFloat16, .device = remat}).cumsum(0);
  EXPECT_EQ(sums[2047].item<float>(), 2048);
  EXPECT_EQ(indices_in(tensor({-3, 1}).to(remat).cumsum(0)), (Indices{-3, -2}));
  EXPECT_EQ(indices_in(on_remat({1.5, 1.5}).cumsum(0, kInt64)), (Indices{1, 2}));
  const AutocastGuard autocast;
  EXPECT_EQ(sums.cumsum(0).dtype(), kFloat32);
}

TEST_P(Ordering, DrawsFollowTheirWeights) {
  constexpr int64_t kDraws = 20'000;
  manual_seed(1);
  const Tensor weights = on_remat({0, 2e38F, 0, 1e38F, 1e38F, 0});
  const auto expect_shares = [&](const Tensor& drawn, const Floats& wanted) {
    const Floats counts = floats(zeros(6, {.device = remat}).scatter_add(0, drawn, ones(kDraws, {.device = remat})));
    for (size_t i = 0; i < wanted.size(); ++i)
      EXPECT_NEAR(counts[i] / kDraws, wanted[i], wanted[i] == 0 ? 0 : 0.015) << i;
  };
  const Floats first{0, 0.5, 0, 0.25, 0.25, 0};
  expect_shares(weights.multinomial(kDraws, true), first);
  expect_shares(weights.expand({kDraws, 6}).multinomial(1).flatten(), first);
  const Tensor pairs = weights.expand({kDraws, 6}).multinomial(2);
  expect_shares(pairs.select(1, 0), first);
  expect_shares(pairs.select(1, 1), {0, 1.F / 3, 0, 1.F / 3, 1.F / 3, 0});
  EXPECT_EQ((pairs.select(1, 0) == pairs.select(1, 1)).sum().item<int64_t>(), 0);
}

TEST_P(Ordering, MistakesAreNamed) {
  const Tensor x = on_remat({1, 2, 3});
  for (const float bad : {-1.F, NAN, INFINITY})
    EXPECT_ERROR(floats(on_remat({1, 1, 1, bad}).view({2, 2}).multinomial(1)), "multinomial", "row 1");
  EXPECT_ERROR(floats((x * 0).multinomial(2)), "not all 0");
  EXPECT_ERROR(x.multinomial(4), "4 of 3", "replacement");
  EXPECT_ERROR(x.topk(4), "topk", "from 0 to 3");
  EXPECT_ERROR(floats(x.scatter(0, tensor({3}).to(remat), 1)), "scatter", "index 3");
  EXPECT_ERROR(x.scatter(0, tensor({0, 1}).to(remat), on_remat({1})), "scatter", "source of shape [1]");
  EXPECT_ERROR(x.scatter_add(0, tensor({0}).to(remat), x.to(kBFloat16)), "scatter_add", "one dtype");
  EXPECT_ERROR(rotary_embedding(x, x, x), "rotary_embedding", "width / 2");
}

}  // namespace
}  // namespace remat::testing
