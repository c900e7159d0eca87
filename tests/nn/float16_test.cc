// Float16 as a dtype, under autocast, and with a gradient scaler. The table of cases covers each op in it.
#include <cmath>

#include "support/device_test.h"

namespace remat::testing {
namespace {

class HalfPrecision : public DeviceTest {};
ON_BOTH_DEVICES(HalfPrecision);

TEST_P(HalfPrecision, EveryValueSurvivesAndEveryTieGoesToEven) {
  std::vector<uint16_t> finite(0x7C00);
  Floats values;
  Floats ties;
  Floats evens;
  const auto value_of = [](int bits) {
    return std::ldexp(static_cast<float>(bits % 1024 + (bits < 1024 ? 0 : 1024)), std::max(bits / 1024, 1) - 25);
  };
  for (int bits = 0; bits < 0x7C00; ++bits) {
    finite[static_cast<size_t>(bits)] = static_cast<uint16_t>(bits);
    values.push_back(value_of(bits));
    ties.push_back((value_of(bits) + value_of(bits + 1)) / 2);
    evens.push_back(bits == 0x7BFF ? INFINITY : value_of(bits + bits % 2));
  }
  const Tensor all = from_data(finite.data(), std::ssize(finite), {.dtype = kFloat16}).to(remat);
  EXPECT_TRUE(floats(all.to(kFloat32)) == values);
  EXPECT_EQ(bits(on_remat(values).to(kFloat16)), bits(all));
  EXPECT_TRUE(floats(-(-on_remat(ties)).to(kFloat16)) == evens);
  EXPECT_EQ(bits((on_remat(ties) * (1 - 0x1p-23)).to(kFloat16)), bits(all));
  const Floats special = floats(on_remat({-INFINITY, 1e30F, NAN}).to(kFloat16));
  EXPECT_TRUE(special[0] == -INFINITY && special[1] == INFINITY && std::isnan(special[2]));
}

TEST_P(HalfPrecision, PromotesAsInPyTorch) {
  const Tensor half = on_remat({0.1F}).to(kFloat16);
  const Tensor brain = half.to(kBFloat16);
  EXPECT_EQ((half + brain).dtype(), kFloat32);
  EXPECT_EQ(cat({half, brain}).dtype(), kFloat32);
  EXPECT_EQ((half * half.to(kFloat32)).dtype(), kFloat32);
  EXPECT_EQ((half * half.to(kFloat32).squeeze() + half.to(kInt64) - 2.5).dtype(), kFloat16);
  EXPECT_TRUE((half == 0.1).item<bool>());
  for (const auto& [input, result] : {std::pair{half, kBFloat16}, {brain, kFloat16}, {half, kFloat32}})
    EXPECT_EQ(floats(rms_norm(input, 1, {}, 0, result)), Floats{1});
}

TEST_P(HalfPrecision, AutocastKeepsItsDtypeThroughInnerGuards) {
  const Tensor x = ones({1, 2, 8, 8}, {.device = remat});
  {
    const AutocastGuard autocast(kFloat16);
    const AutocastGuard off(false);
    const AutocastGuard on;
    for (const Tensor& result : {matmul(x, x), linear(x, x[0][0]), conv2d(x, x), scaled_dot_product_attention(x, x, x)})
      EXPECT_EQ(result.dtype(), kFloat16);
  }
  const AutocastGuard autocast;
  EXPECT_EQ(matmul(x, x).dtype(), kBFloat16);
  EXPECT_ERROR(AutocastGuard{kInt64}, "float16", "int64");
}

TEST_P(HalfPrecision, IsSavedAsItIsAndLoadsExactly) {
  const TemporaryFolder folder;
  const nn::BuildGuard guard({.device = remat, .dtype = kFloat16});
  const nn::Linear saved(5, 3);
  const nn::Linear loaded(5, 3);
  save(saved, folder.path("half"));
  load(loaded, folder.path("half"));
  EXPECT_TRUE(has_parts(folder.read("half"), {"\"F16\""}));
  EXPECT_EQ(bits(loaded->parameters()), bits(saved->parameters()));
}

// Unscaled, each of these logits' gradients is 2^-26, which float16 takes for 0.
TEST_P(HalfPrecision, TheScaleReachesIntoTheFusedLoss) {
  constexpr int64_t kCount = 8192;
  const TensorOptions here{.device = remat};
  const Tensor weight = zeros({kCount, 1}, here).requires_grad_();
  const Tensor labels = zeros(kCount, {.dtype = kInt64, .device = remat});
  optim::SGD sgd({weight}, 1);
  amp::GradScaler scaler({.init_scale = 1024});
  const AutocastGuard autocast(kFloat16);
  scaler.scale(linear_cross_entropy(ones({kCount, 1}, here), weight, labels)).backward();
  scaler.unscale_(sgd);
  EXPECT_NEAR(weight.grad()[5].item<float>() * kCount, 1, 0.01);
}

TEST_P(HalfPrecision, TheScalerSkipsOverflowsAndGrowsAgain) {
  const TemporaryFolder folder;
  const nn::BuildGuard guard({.device = remat, .initialize = false});
  nn::Linear model(1, 1, {.bias = false});
  optim::SGD sgd(model->parameters(), 1);
  const amp::GradScalerOptions options{.init_scale = 0x1p17, .growth_interval = 3};
  const auto scales_of = [&](amp::GradScaler& scaler, int steps) {
    const AutocastGuard autocast(kFloat16);
    std::vector<double> scales;
    for (int step = 0; step < steps; ++step) {
      sgd.zero_grad();
      scaler.scale(model(ones(1, {.device = remat})).sum()).backward();
      scaler.step(sgd);
      scaler.update();
      scales.push_back(std::log2(scaler.get_scale()));
    }
    return scales;
  };
  amp::GradScaler first(options);
  EXPECT_EQ(scales_of(first, 4), (std::vector<double>{16, 15, 15, 15}));
  EXPECT_EQ(floats(model->weight), Floats{-2});
  save_checkpoint(folder.path("run"), *model, sgd, {}, {.scaler = &first});
  amp::GradScaler second(options);
  load_checkpoint(folder.path("run"), *model, sgd, {}, &second);
  EXPECT_EQ(scales_of(second, 2), (std::vector<double>{16, 15}));
  EXPECT_EQ(floats(model->weight), Floats{-3});
  amp::GradScaler off({.enabled = false});
  EXPECT_EQ(scales_of(off, 1), std::vector<double>{0});
  EXPECT_EQ(floats(model->weight), Floats{-4});

  EXPECT_ERROR(second.update(), "needs a step()");
  second.step(sgd);
  EXPECT_ERROR(second.step(sgd), "stepped already");
  EXPECT_ERROR(second.unscale_(sgd), "unscaled already");
  model->to(kFloat16);
  EXPECT_ERROR(first.unscale_(sgd), "float16 gradient");
  EXPECT_ERROR(amp::GradScaler({.init_scale = 0}), "scale must be");
}

}  // namespace
}  // namespace remat::testing
