#include <cmath>

#include "support/device_test.h"

namespace remat::testing {
namespace {

namespace init = nn::init;

class Init : public DeviceTest {
 protected:
  Tensor weight(const Dims& sizes) const {
    manual_seed(4);
    return full(sizes, 9.0, {.device = remat, .requires_grad = true});
  }
  static double root_mean_square(const Tensor& values) { return values.square().mean().sqrt().item<double>(); }
};
ON_BOTH_DEVICES(Init);

TEST_P(Init, DeviationsFollowTheFans) {
  const Dims sizes{90, 20, 5};  // 100 in, 450 out
  const double xavier = std::sqrt(2 / 550.0);
  EXPECT_NEAR(root_mean_square(init::xavier_normal_(weight(sizes), 2)) / xavier, 2, 0.05);
  EXPECT_NEAR(init::xavier_uniform_(weight(sizes)).max().item<double>() / xavier, std::sqrt(3), 0.01);
  EXPECT_NEAR(root_mean_square(init::kaiming_normal_(weight(sizes))), std::sqrt(2 / 100.0), 0.004);
  EXPECT_NEAR(root_mean_square(init::kaiming_normal_(weight(sizes), 0, init::kFanOut, init::kTanh)),
              5 / 3.0 / std::sqrt(450), 0.002);
  // That is how a linear layer starts.
  EXPECT_NEAR(init::kaiming_uniform_(weight(sizes), std::sqrt(5)).max().item<double>(), 0.1, 0.001);
  EXPECT_ERROR(init::xavier_normal_(weight(3)), "xavier_normal_", "two dimensions");
  EXPECT_EQ(init::kaiming_normal_(weight({3, 0})).numel(), 0);
}

TEST_P(Init, IdentitiesPassTheirInputThrough) {
  EXPECT_EQ(floats(init::eye_(weight({2, 3}))), (Floats{1, 0, 0, 0, 1, 0}));
  EXPECT_EQ(floats(init::dirac_(weight({2, 2, 3}))), (Floats{0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0}));
  const Tensor cleared = init::zeros_(weight(2));
  EXPECT_TRUE(cleared.is_leaf() && cleared.requires_grad());
  EXPECT_EQ(floats(cleared), (Floats{0, 0}));
}

TEST_P(Init, TruncatedNormalsHaveTheRightMoments) {
  const Tensor central = init::trunc_normal_(weight(8000));
  EXPECT_LE(central.abs().max().item<double>(), 2);
  EXPECT_NEAR(root_mean_square(central), 0.8796, 0.02);
  // Beyond 10 deviations, the mean is 10.098.
  EXPECT_NEAR(init::trunc_normal_(weight(2000), 1, 2, 21, INFINITY).mean().item<double>(), 21.196, 0.02);
  EXPECT_NEAR(init::trunc_normal_(weight(2000), 0, 1, -INFINITY, -10).mean().item<double>(), -10.098, 0.01);
}

TEST_P(Init, OrthogonalMatricesOfEveryShape) {
  for (const Dims& sizes : {Dims{65, 65}, Dims{7, 3, 4}, Dims{20, 3}}) {
    const Tensor matrix = init::orthogonal_(weight(sizes), 2).detach().cpu().flatten(1);
    const Tensor gram = matrix.size(0) <= matrix.size(1) ? matrix.matmul(matrix.t()) : matrix.t().matmul(matrix);
    EXPECT_LT(relative_error(gram, init::eye_(zeros_like(gram)) * 4), 2e-6) << sizes;
  }
}

TEST_P(Init, SparseColumnsDiffer) {
  const Tensor is_zero = (init::sparse_(weight({10, 4}), 0.25) == 0).to(kFloat32);
  EXPECT_EQ(floats(is_zero.sum(0)), Floats(4, 3));
  EXPECT_NE(floats(is_zero.select(1, 0)), floats(is_zero.select(1, 1)));
}

}  // namespace
}  // namespace remat::testing
