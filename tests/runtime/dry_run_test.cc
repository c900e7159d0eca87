#include <thread>

#include "models/gpt.h"
#include "support/device_test.h"
#include "support/models.h"

namespace remat::testing {
namespace {

using Step = std::function<void()>;

Step resnet_step(Device device) {
  return [training = std::make_shared<Training>(tiny_resnet(), device)] { training->step(64, 16); };
}

// It clears the gradients first and reads its loss, as many programs do.
Step gpt_step(Device device, const examples::GptConfig& config, int64_t batch_size) {
  const auto model = std::make_shared<examples::Gpt>(config);
  model->to(device);
  const auto adam = std::make_shared<optim::AdamW>(model->parameters());
  return [=] {
    const AutocastGuard autocast(device.is_cuda());
    adam->zero_grad();
    const Tensor tokens = randint(config.vocabulary, {batch_size, config.context}).to(device);
    const Tensor loss = model->loss(tokens, tokens);
    loss.backward();
    adam->step();
    EXPECT_EQ(loss.item<float>() == 0, is_dry_run());
  };
}

class DryRuns : public DeviceTest {
 protected:
  void expect_forecast_to_hold(size_t percent_too_little, const std::function<Step()>& make_step) {
    without_guards();
    const Forecast forecast = dry_run(remat, make_step);
    EXPECT_EQ(stats(remat).peak_bytes, 0U);
    const Step step = make_step();
    step();
    reset_stats(remat);
    step();
    const auto peak = static_cast<double>(stats(remat).peak_bytes);
    // On a GPU it has to guess the libraries' workspaces, which in so small a model are a large part.
    EXPECT_NEAR(static_cast<double>(forecast.peak_bytes()), peak, remat.is_cuda() ? 0.25 * peak : 0);
    EXPECT_EQ(forecast.slowdown(forecast.peak_bytes() * 11 / 10), 1);
    const size_t smallest = forecast.smallest_budget();
    EXPECT_GT(forecast.slowdown(smallest), 1);
    EXPECT_FALSE(forecast.fits(smallest * 9 / 10));
    if (remat.is_cuda()) return;
    set_budget(remat, smallest * 105 / 100);
    step();
    EXPECT_THROW((set_budget(remat, smallest * percent_too_little / 100), step()), OutOfMemory);
  }
};

TEST_P(DryRuns, PredictAResNet) {
  // The forecast counts a workspace for each of the CPU's threads, and a real run can do with one.
  const size_t percent_too_little = std::thread::hardware_concurrency() <= 2 ? 90 : 40;
  expect_forecast_to_hold(percent_too_little, [&] { return resnet_step(remat); });
}

TEST_P(DryRuns, PredictAGpt) {
  expect_forecast_to_hold(90, [&] { return gpt_step(remat, {2, 64, 64, 256}, 16); });
}

// For wide heads cuDNN pads the scores to whole tiles, which for short sequences are most of its workspace.
TEST_P(DryRuns, PredictAttentionsWorkspace) {
  without_guards();
  const bool is_large = remat.is_cuda() && !is_under_compute_sanitizer();
  for (const Dims& sizes : {Dims{is_large ? 8192 : 8, 8, 16, 64}, Dims{is_large ? 64 : 1, 4, 130, 256}}) {
    const Step step = [&] {
      const auto leaf = [&] { return randn(sizes, {.dtype = kBFloat16, .device = remat, .requires_grad = true}); };
      scaled_dot_product_attention(leaf(), leaf(), leaf()).sum().backward();
    };
    const Forecast forecast = dry_run(remat, [&] { return step; });
    reset_stats(remat);
    step();
    const auto peak = static_cast<double>(stats(remat).peak_bytes);
    EXPECT_NEAR(static_cast<double>(forecast.peak_bytes()), peak, remat.is_cuda() ? 0.05 * peak : 0) << sizes;
  }
}

ON_BOTH_DEVICES(DryRuns);

TEST(DryRun, CountsThePaddingOfAttentionsScores) {
  const auto peak_with = [](int64_t length) {
    const Step step = [=] {
      const Tensor x =
          zeros({512, 8, length, 136}, {.dtype = kBFloat16, .device = "cuda+remat", .requires_grad = true});
      scaled_dot_product_attention(x, x, x).sum().backward();
    };
    return static_cast<double>(dry_run("cuda+remat", [&] { return step; }).peak_bytes());
  };
  const double one_tile_each = 512.0 * 8 * 64 * 128 * 2;
  EXPECT_NEAR(peak_with(2), one_tile_each, 0.25 * one_tile_each);
}

TEST(DryRun, NeedsNoGpuAndNoMemory) {
  const ScopedContext host(kCPU);
  const Forecast forecast = dry_run("cuda+remat:7", [] { return gpt_step("cuda+remat:7", {2, 16384, 1024}, 512); });
  EXPECT_GT(forecast.peak_bytes(), parse_bytes("500GiB"));
  EXPECT_LT(stats(kCPU).peak_bytes, kMiB);

  const Profile profile = forecast.profile(forecast.peak_bytes() * 4 / 5);
  EXPECT_GT(profile.total.recomputations, 0U);
  EXPECT_EQ(profile.module("h.1.mlp.c_fc").at_peak[MemoryKind::kWeights], size_t{4} * 16385 * 65536);
  EXPECT_EQ(profile.total.at_peak[MemoryKind::kOptimizerState], 2 * profile.total.at_peak[MemoryKind::kWeights]);
  EXPECT_THROW(forecast.profile(kMiB), OutOfMemory);
}

TEST(DryRun, LeavesTheProgramAsItWas) {
  const Device device = "cpu+remat";
  const nn::Linear outside(4, 4);
  const Tensor on_device = ones(4, {.device = device});
  const std::vector<std::string> weights = bits(outside->parameters());
  const RngState generator = get_rng_state();
  const TemporaryFolder folder;
  Tensor escaped;
  const auto dry = [&](const Step& step) { dry_run(device, [&] { return step; }); };

  EXPECT_ERROR(dry([&] { outside->to(device); }), "Module::to", "made before it began");
  EXPECT_ERROR(dry([&] { outside(ones({1, 4})).sum().backward(); }), "backward", "made before it began");
  EXPECT_ERROR(dry([&] { outside->weight.detach().zero_(); }), "made before it began");
  EXPECT_ERROR(dry([&] { outside->load_state_dict(nn::Linear(4, 4)->state_dict()); }), "made before it began");
  EXPECT_ERROR(dry([&] { outside->zero_grad(); }), "zero_grad", "made before it began");
  EXPECT_ERROR(dry([&] { on_device.exp(); }), "put on cpu+remat before it began");
  EXPECT_ERROR(dry([&] { save(outside, folder.path("weights")); }), "cannot save", "in a dry run");
  EXPECT_ERROR(dry([&] { dry([] {}); }), "in a dry run already");
  EXPECT_ERROR(dry([] {}), "ran no op on cpu+remat");
  EXPECT_ERROR(dry_run(kCUDA, [] { return Step(); }), "needs cuda+remat or cpu+remat");
  dry([&] {
    set_budget(device, 1);
    const nn::Linear inside(4, 4);
    inside->load_state_dict(outside->state_dict());
    inside->to(device);
    escaped = inside(outside->weight.detach().to(device) + randn(4, {.device = device}));
    EXPECT_EQ(floats(escaped.t()), Floats(16, 0));
    EXPECT_EQ(floats(tensor({1.0, 2.0}) * 2), (Floats{2, 4}));
  });

  EXPECT_FALSE(is_dry_run());
  EXPECT_ERROR(floats(escaped), "has no values");
  EXPECT_ERROR(escaped.exp(), "has no values");
  EXPECT_EQ(bits(outside->parameters()), weights);
  EXPECT_FALSE(outside->weight.grad().defined());
  EXPECT_EQ(get_rng_state(), generator);
  EXPECT_EQ(floats(on_device + 1), Floats(4, 2));
}

TEST(DryRun, ValuesLastUntilTheyMeetATensorWithNone) {
  const ScopedContext host(kCPU);
  const Device device = "cpu+remat";
  const Tensor outside = tensor({1.0, 2.0});
  dry_run(device, [&] {
    const Tensor written = outside * 2;
    const Tensor view = written.narrow(0, 1, 1);
    EXPECT_EQ(floats(outside + ones(2)), Floats(2, 0));
    EXPECT_EQ(floats(view), Floats{4});
    written.add_(ones(2));
    EXPECT_EQ(floats(view), Floats{0});
    EXPECT_EQ(floats(outside.to(device).cpu() + outside), Floats(2, 0));
    return [&] { ones(2, {.device = device}); };
  });
  EXPECT_EQ(floats(outside), (Floats{1, 2}));
  EXPECT_EQ(stats(kCPU).resident_bytes, internal::kAlignment);
}

TEST(DryRun, ARecordingThatItLeavesRunningIsForgotten) {
  const Device device = "cpu+remat";
  dry_run(device, [&] {
    start_profile(device);
    return [&] { ones(2, {.device = device}); };
  });
  EXPECT_ERROR(stop_profile(device), "no profile has been started");
  EXPECT_FALSE(internal::CallShapes::are_wanted());
}

TEST(DryRun, OtherThreadsGoOnForReal) {
  const Device device = "cpu+remat";
  dry_run(device, [&] {
    std::jthread([&] { EXPECT_EQ(floats(ones(2, {.device = device})), Floats(2, 1)); }).join();
    return [&] { ones(2, {.device = device}); };
  });
}

TEST(DryRun, ABudgetMayBeAShare) {
  EXPECT_EQ(parse_budget("40%", [] { return 1000; }), 400U);
  EXPECT_EQ(parse_budget(" 40 % ", [] { return 1000; }), 400U);
  EXPECT_EQ(parse_budget("2KiB", nullptr), 2048U);
  EXPECT_ERROR(parse_budget("-5%", nullptr), "-5%", "as in 40%");
}

}  // namespace
}  // namespace remat::testing
