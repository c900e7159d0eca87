#include "support/device_test.h"

namespace remat::testing {
namespace {

class Autograd : public DeviceTest {
 protected:
  Tensor leaf(const Floats& values) const { return on_remat(values).requires_grad_(); }
};

TEST_P(Autograd, SharedParametersAndRepeatedPassesAccumulate) {
  const Tensor w = leaf({1, 2});
  (w * w + w * 3).sum().backward();
  EXPECT_EQ(floats(w.grad()), (Floats{5, 7}));
  const Tensor first = w.grad();
  w.sum().backward();
  EXPECT_EQ(floats(first), (Floats{6, 8}));
}

TEST_P(Autograd, GradientsShareNoMemory) {
  const Tensor a = leaf({1, 2});
  const Tensor b = leaf({3, 4});
  const Tensor given = on_remat({1, 1});
  (a + b).backward(given);
  a.grad().mul_(5);
  EXPECT_EQ(floats(b.grad()), (Floats{1, 1}));
  const Tensor y = a * 1;
  (y + y + y).backward(given);
  EXPECT_EQ(floats(given), (Floats{1, 1}));
}

TEST_P(Autograd, ASecondPassNeedsRetainGraph) {
  const Tensor w = leaf({1, 2});
  const Tensor loss = (w * w).sum();
  loss.backward({.retain_graph = true});
  evict_all(remat);
  loss.backward();
  EXPECT_ERROR(loss.backward(), "mul", "retain_graph");
  EXPECT_EQ(floats(w.grad()), (Floats{4, 8}));
}

TEST_P(Autograd, DetachSharesTheStorageAndStopsTheGradient) {
  const Tensor w = leaf({1, 2});
  (w * w.detach()).sum().backward();
  EXPECT_EQ(floats(w.grad()), (Floats{1, 2}));
  w.detach().add_(1);
  EXPECT_EQ(floats(w), (Floats{2, 3}));
}

TEST_P(Autograd, WritingASavedTensorIsAnErrorThatChangesNoGradient) {
  const Tensor w = leaf({1, 2});
  const Tensor other = leaf({1, 2});
  const Tensor y = w.exp();
  const Tensor loss = (y + other).sum();
  y.detach()[0].add_(1);
  EXPECT_ERROR(loss.backward(), "exp", "modified by an in-place operation");
  EXPECT_FALSE(other.grad().defined());
}

TEST_P(Autograd, AnOptimizerStepInvalidatesTheGraph) {
  const Tensor w = leaf({1, 2});
  const Tensor loss = (w * w).sum();
  loss.backward({.retain_graph = true});
  optim::SGD({w}, 0.1).step();
  EXPECT_ERROR(loss.backward(), "modified by an in-place operation");
}

TEST_P(Autograd, LeavesAreWrittenOnlyWithoutGrad) {
  const Tensor w = leaf({1, 2});
  EXPECT_ERROR(w.add_(1), "leaf");
  EXPECT_ERROR(w[0].zero_(), "view of a leaf");
  const Tensor y = w * 1;
  Tensor view;
  {
    const NoGradGuard no_grad;
    w[0].add_(1);
    view = y[0];
    EXPECT_FALSE((w * 2).requires_grad());
  }
  EXPECT_ERROR(view.add_(1), "NoGradGuard");
  EXPECT_EQ(floats(w), (Floats{2, 2}));
}

TEST_P(Autograd, RetainGradKeepsAnIntermediateGradient) {
  const Tensor y = leaf({1, 2}) * 2;
  const Tensor plain_intermediate = y * y;
  y.retain_grad();
  plain_intermediate.sum().backward();
  EXPECT_EQ(floats(y.grad()), (Floats{4, 8}));
  EXPECT_FALSE(plain_intermediate.grad().defined());
}

TEST_P(Autograd, AGradientHasItsParametersLayout) {
  const Tensor w = randn({4, 3, 2, 2}).contiguous(MemoryFormat::ChannelsLast).to(remat).requires_grad_();
  (w.flatten() * 2).sum().backward();
  EXPECT_EQ(w.grad().strides(), w.strides());
}

TEST_P(Autograd, WhatIsUnsupportedSaysSo) {
  const Tensor w = leaf({1, 2});
  EXPECT_ERROR(w.sum().backward({.create_graph = true}), "create_graph", "not supported");
  EXPECT_ERROR((w * 2).backward(), "[2]", "scalar");
  EXPECT_ERROR((w * 2).backward(on_remat({1})), "[1]", "[2]");
  EXPECT_ERROR(on_remat({1}).backward(), "does not require grad");
  EXPECT_ERROR((w * 2).requires_grad_(false), "detach");
  EXPECT_ERROR(w.to(kInt64).requires_grad_(), "int64");
}

ON_BOTH_DEVICES(Autograd);

}  // namespace
}  // namespace remat::testing
