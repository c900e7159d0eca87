#include "support/device_test.h"

namespace remat::testing {
namespace {

class NarrowAdam : public DeviceTest {};
ON_BOTH_DEVICES(NarrowAdam);

void step_with_gradients(optim::Optimizer& optimizer, int64_t first, int64_t end) {
  for (int64_t step = first; step < end; ++step) {
    for (const Tensor& parameter : optimizer.parameters())
      parameter.mutable_grad() = full_like(parameter, 1 + step % 2);
    optimizer.step();
  }
}

// Each update is a fortieth of a weight's last place, and the second moment soon changes by less than half of its own.
TEST_P(NarrowAdam, UpdatesBelowTheLastPlaceCountOnAverage) {
  const auto means_after_training = [&](DType weights, DType moments) {
    const Tensor weight = full(2003, 1.75, {.dtype = weights, .device = remat, .requires_grad = true});
    optim::AdamW adam({weight}, {.lr = 2e-4, .moment_dtype = moments});
    step_with_gradients(adam, 0, repeats(600, 20));
    const NamedTensors state = adam.state_dict();
    EXPECT_EQ(weight.dtype(), weights);
    EXPECT_EQ(state["0.exp_avg_sq"].dtype(), moments);
    return stack({1.75 - weight.detach().to(kFloat32).mean(), state["0.exp_avg"].to(kFloat32).mean(),
                  state["0.exp_avg_sq"].to(kFloat32).mean()});
  };
  const Tensor exact = means_after_training(kFloat32, kFloat32);
  for (const auto& [weights, moments] :
       {std::pair{kBFloat16, kBFloat16}, {kBFloat16, kFloat32}, {kFloat32, kBFloat16}}) {
    EXPECT_LT((means_after_training(weights, moments) / exact - 1).abs().max().item<float>(), repeats(2, 20) / 100.0)
        << weights << " " << moments;
  }
}

TEST_P(NarrowAdam, RoundingRepeatsAcrossACheckpointAndLeavesTheGeneratorAlone) {
  const TemporaryFolder folder;
  const auto train = [&](Device device, int64_t first, int64_t end) {
    nn::Module model;
    // More than one launch takes, with a float32 one among them.
    for (int i = 0; i < 40; ++i)
      model.register_parameter("p" + std::to_string(i),
                               ones(300, {.dtype = i == 35 ? kFloat32 : kBFloat16, .device = device}));
    optim::Adam adam(model.parameters());
    if (first > 0) load_checkpoint(folder.path("run"), model, adam);
    manual_seed(static_cast<uint64_t>(end));
    step_with_gradients(adam, first, end);
    EXPECT_EQ(get_rng_state().counter, 0U);
    save_checkpoint(folder.path("run"), model, adam, {end});
    return bits(model.parameters());
  };
  const std::vector<std::string> unbroken = train(plain, 0, 6);
  EXPECT_NE(unbroken[0], unbroken[1]);
  EXPECT_NE(train(remat, 0, 3), unbroken);
  EXPECT_EQ(train(remat, 3, 6), unbroken);
}

TEST_P(NarrowAdam, MomentsFollowAConvertedModel) {
  nn::Linear model(3, 3);
  model->to(remat);
  optim::AdamW adam(model->parameters());
  step_with_gradients(adam, 0, 1);
  model->to(kBFloat16);
  step_with_gradients(adam, 1, 2);
  const Tensor mean = adam.state_dict()["0.exp_avg"];
  EXPECT_EQ(mean.dtype(), kBFloat16);
  EXPECT_NEAR(mean.max().item<float>(), 0.29, 0.003);
  EXPECT_ERROR(optim::Adam(model->parameters(), {.moment_dtype = kInt64}), "moment_dtype", "int64");
  EXPECT_ERROR(optim::SGD(model->parameters()).step(), "float32", "bfloat16");
}

}  // namespace
}  // namespace remat::testing
