// An element that an op passes over gets a gradient of 0, even if the result's gradient is infinite.
#include <cmath>

#include "support/device_test.h"

namespace remat::testing {
namespace {

class SelectingGradients : public DeviceTest {
 protected:
  using Function = std::function<Tensor(const Tensor&)>;
  static constexpr float kInf = INFINITY;

  Floats gradient(const Floats& values, const Function& function) const {
    const Tensor x = on_remat(values).requires_grad_();
    function(x).sum().backward();
    return floats(x.grad());
  }

  Floats from_infinity(const Floats& values, const Function& function) const {
    return gradient(values, [&](const Tensor& x) { return function(x) * kInf; });
  }
};
ON_BOTH_DEVICES(SelectingGradients);

TEST_P(SelectingGradients, OfTheLargerOrSmallerOfTwo) {
  const Tensor zero = on_remat({0});
  EXPECT_EQ(gradient({-1, 4}, [&](const Tensor& x) { return maximum(x, zero).sqrt(); }), (Floats{0, 0.25}));
  EXPECT_EQ(gradient({-1, 4}, [&](const Tensor& x) { return maximum(zero, x).sqrt(); }), (Floats{0, 0.25}));
  EXPECT_EQ(from_infinity({-1, 0, 4}, [&](const Tensor& x) { return minimum(x, zero); }), (Floats{kInf, kInf, 0}));
  EXPECT_EQ(from_infinity({-1, 0, 4}, [&](const Tensor& x) { return minimum(zero, x); }), (Floats{kInf, kInf, 0}));
  // As in PyTorch, a tie halves the gradient, and beside a NaN neither side loses.
  EXPECT_EQ(gradient({0, NAN}, [&](const Tensor& x) { return maximum(x, zero); }), (Floats{0.5, 1}));
  EXPECT_EQ(gradient({1}, [&](const Tensor& x) { return maximum(x, on_remat({NAN})); }), Floats{1});
}

TEST_P(SelectingGradients, OfAnExtreme) {
  EXPECT_EQ(gradient({-1, 0}, [](const Tensor& x) { return std::get<0>(x.max(0)).sqrt(); }), (Floats{0, kInf}));
  EXPECT_EQ(gradient({1, 0}, [](const Tensor& x) { return std::get<0>(x.min(0)).sqrt(); }), (Floats{0, kInf}));
  EXPECT_EQ(gradient({-1, 0, 0}, [](const Tensor& x) { return x.max().sqrt(); }), (Floats{0, kInf, kInf}));
  EXPECT_EQ(gradient({1, 0}, [](const Tensor& x) { return x.min().sqrt(); }), (Floats{0, kInf}));
  EXPECT_EQ(gradient({NAN, 3, NAN}, [](const Tensor& x) { return x.max(); }), (Floats{0.5, 0, 0.5}));
}

TEST_P(SelectingGradients, OfOpsThatBlockSomeElements) {
  const Floats second{0, kInf};
  EXPECT_EQ(from_infinity({-1, 4}, [](const Tensor& x) { return x.relu(); }), second);
  EXPECT_EQ(from_infinity({-1, 4}, [](const Tensor& x) { return x.clamp(0, 5); }), second);
  EXPECT_EQ(from_infinity({0, 4}, [](const Tensor& x) { return x.abs(); }), second);
  EXPECT_EQ(from_infinity({-1, 4}, [](const Tensor& x) { return where(x > 0, x, 1); }), second);
  EXPECT_EQ(from_infinity({-1, 4}, [](const Tensor& x) { return x.masked_fill(x < 0, 1); }), second);
  EXPECT_EQ(from_infinity({-1, 4}, [](const Tensor& x) { return triu(x.view({1, 2}), 1); }), second);
  EXPECT_EQ(from_infinity({-1, 4}, [](const Tensor& x) { return max_pool2d(x.view({1, 1, 1, 2}), {1, 2}); }), second);
  const Tensor labels = tensor({-100, 0}).to(remat);
  EXPECT_EQ(from_infinity({1, 2, 3, 3},
                          [&](const Tensor& x) {
                            return cross_entropy(x.view({2, 2}), labels);
                          }),
            (Floats{0, 0, -kInf, kInf}));
}

TEST_P(SelectingGradients, OfDropout) {
  Floats kept;
  const Floats grad = from_infinity(Floats(67, 1), [&](const Tensor& x) {
    Tensor y = dropout(x, 0.5, true);
    kept = floats(y);
    return y;
  });
  ASSERT_GT(std::count(kept.begin(), kept.end(), 0), 0);
  for (size_t i = 0; i < kept.size(); ++i) EXPECT_EQ(grad[i], kept[i] == 0 ? 0 : kInf) << i;
  EXPECT_TRUE(std::isnan(dropout(on_remat({NAN}), 1, true).item<float>()));
}

TEST_P(SelectingGradients, OfBatchNormInEvaluationIgnoresTheInput) {
  const auto normalized = [&](const Tensor& x) {
    return batch_norm(x.view({2, 1}), {}, {}, on_remat({0}), on_remat({4}), false, 0.1, 0);
  };
  EXPECT_EQ(gradient({kInf, 1}, normalized), (Floats{0.5, 0.5}));
}

TEST_P(SelectingGradients, OfAttentionToAMaskedKey) {
  const Tensor values = on_remat({0, 1, 2}).view({3, 1});
  const Floats grad = from_infinity({1, 2, 3}, [&](const Tensor& keys) {
    return scaled_dot_product_attention(on_remat({1}).view({1, 1}), keys.view({3, 1}), values, values.t() > 0);
  });
  EXPECT_EQ(grad[0], 0);
}

}  // namespace
}  // namespace remat::testing
