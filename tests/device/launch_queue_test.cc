#include <utility>

#include "support/device_test.h"

namespace remat::testing {
namespace {

// Guard bytes are checked after each op, which keeps the plain device from batching its launches.
class LaunchQueue : public DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    if (remat_context) (*remat_context)->debug() = {};
  }
};
INSTANTIATE_TEST_SUITE_P(On, LaunchQueue, ::testing::Values(kCUDA), device_type_name);

// The data, the dropout masks, the learning rate and Adam's constants are new at every step.
Tensors train_with_changing_arguments(Device device, const std::function<void(int)>& after_step) {
  const nn::Sequential model(nn::Conv2d(3, 16, 3), nn::BatchNorm2d(16), nn::ReLU(), nn::Conv2d(16, 8, 1),
                             nn::Dropout(0.3), nn::Flatten(), nn::Linear(8 * 14 * 14, 5));
  model->to(device);
  optim::Adam adam(model->parameters());
  for (int step = 0; step < 30; ++step) {
    const AutocastGuard autocast;
    const Tensor images = randn({32, 3, 16, 16}).to(device);
    const Tensor labels = randint(5, 32).to(device);
    (cross_entropy(model(images), labels) * (step % 3 + 1)).backward();
    adam.options().lr = 0.01 / (step + 1);
    adam.step();
    adam.zero_grad();
    after_step(step);
  }
  return model->parameters();
}

TEST_P(LaunchQueue, AGraphFollowsChangingArguments) {
  expect_as_plain([](Device device) { return train_with_changing_arguments(device, [](int) {}); });
  EXPECT_EQ(stats(plain).graphed_launches, 0U);
  EXPECT_GT(stats(remat).graphed_launches, 300U);
}

TEST_P(LaunchQueue, GraphsSurviveNewBudgetsAndFreedPages) {
  expect_as_plain([&](Device device) {
    return train_with_changing_arguments(device, [&](int step) {
      if (step == 12) empty_cache(device);
      if (step == 18 && device == remat) set_budget(device, stats(device).peak_bytes * 9 / 10);
    });
  });
  EXPECT_GT(stats(remat).graphed_launches, 0U);
}

TEST_P(LaunchQueue, TheSameKernelsOnOtherTensorsGiveThoseTensorsResults) {
  Tensors inputs;
  for (int round = 0; round < 20; ++round) inputs.push_back(on_remat({static_cast<float>(round)}));
  for (int round = 0; round < 20; ++round) {
    Tensor x = inputs[static_cast<size_t>(round)] * round;
    for (int i = 0; i < 10; ++i) x = x + 1;
    EXPECT_EQ(x.item<float>(), round * round + 10);
  }
  EXPECT_GT(stats(remat).graphed_launches, 100U);
}

// cuDNN, which takes the wide heads, copies the lengths from the host unless they are a multiple of 128.
TEST_P(LaunchQueue, AttentionOfAnyLengthRepeatsItsBits) {
  for (const auto& [length, width] : {std::pair{40, 64}, {40, 256}, {128, 256}}) {
    const Tensor qkv = randn({2, length, 3, 2, width}).to(remat, kBFloat16).requires_grad_();
    std::vector<std::string> grads;
    for (int round = 0; round < 12; ++round) {
      packed_attention(qkv.tanh().sigmoid(), 0, true).tanh().sum().backward();
      grads.push_back(bits(std::exchange(qkv.mutable_grad(), {})));
    }
    EXPECT_EQ(grads, std::vector(grads.size(), grads[0]));
  }
  EXPECT_GT(stats(remat).graphed_launches, 0U);
}

}  // namespace
}  // namespace remat::testing
