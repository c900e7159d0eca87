#include <cmath>

#include "support/device_test.h"

namespace remat::testing {
namespace {

using Rates = std::vector<double>;
using ScheduleList = std::vector<optim::LambdaLR>;

optim::SGD sgd_at(double rate) { return {{zeros(1, {.requires_grad = true})}, rate}; }

// The rate now, and after each further step of all the schedules.
void expect_rates(ScheduleList schedules, const Rates& expected) {
  for (size_t step = 0; step < expected.size(); ++step) {
    EXPECT_NEAR(schedules[0].get_last_lr(), expected[step], 1e-12) << "step " << step;
    for (optim::LambdaLR& schedule : schedules) schedule.step();
  }
}

TEST(Schedules, FollowTheirFormulasAndResume) {
  const auto rates = [](const auto& make) {
    optim::SGD sgd({zeros(1, {.requires_grad = true})}, 1);
    optim::LambdaLR schedule = make(sgd);
    Floats seen;
    for (int step = 0; step < 5; ++step, schedule.step())
      seen.push_back(std::round(1000 * static_cast<float>(sgd.options().lr)));
    schedule.set_step(2);
    EXPECT_EQ(std::round(1000 * schedule.get_last_lr()), seen[2]);
    return seen;
  };
  EXPECT_EQ(rates([](auto& o) { return optim::StepLR(o, 2); }), (Floats{1000, 1000, 100, 100, 10}));
  EXPECT_EQ(rates([](auto& o) { return optim::ExponentialLR(o, 0.6); }), (Floats{1000, 600, 360, 216, 130}));
  EXPECT_EQ(rates([](auto& o) { return optim::LinearLR(o, 0.25, 1, 3); }), (Floats{250, 500, 750, 1000, 1000}));
  EXPECT_EQ(rates([](auto& o) { return optim::CosineAnnealingLR(o, 4, 0.2); }), (Floats{1000, 883, 600, 317, 200}));
  EXPECT_EQ(rates([](auto& o) { return optim::CosineWithWarmupLR(o, 2, 4); }), (Floats{0, 500, 1000, 500, 0}));
  EXPECT_ERROR(rates([](auto& o) { return optim::StepLR(o, 0); }), "step_size");
}

TEST(Schedules, ChainOnOneOptimizer) {
  optim::SGD sgd = sgd_at(1);
  expect_rates({optim::ExponentialLR(sgd, 0.5), optim::StepLR(sgd, 2, 0.1)}, {1, 0.5, 0.025, 0.0125});
  sgd = sgd_at(1);
  expect_rates({optim::LinearLR(sgd, 0.5, 1, 2), optim::ExponentialLR(sgd, 0.5)}, {0.5, 0.375, 0.25, 0.125});
  sgd = sgd_at(1);
  expect_rates({optim::StepLR(sgd, 2, 0.1), optim::CosineAnnealingLR(sgd, 3)}, {1, 0.75, 0.025, 0, 0.0025});
}

TEST(Schedules, AChainRecoversFromARateOfZero) {
  optim::SGD sgd = sgd_at(1);
  expect_rates({optim::CosineWithWarmupLR(sgd, 2, 4), optim::ExponentialLR(sgd, 0.5)}, {0, 0.25, 0.25, 0.0625, 0});
  sgd = sgd_at(1);
  expect_rates({optim::LinearLR(sgd, 0, 1, 1), optim::CosineAnnealingLR(sgd, 2, 0.2)}, {0, 0.6, 0.2});
}

TEST(Schedules, AChainResumesToTheSameBits) {
  const auto chain_on = [](optim::SGD& sgd) {
    return ScheduleList{optim::LinearLR(sgd), optim::ExponentialLR(sgd, 0.97), optim::CosineAnnealingLR(sgd, 30, 1e-3),
                        optim::LambdaLR(sgd, [](int64_t step) { return 1 / std::sqrt(step + 1); })};
  };
  optim::SGD unbroken = sgd_at(0.3);
  ScheduleList stepped = chain_on(unbroken);
  for (int64_t step = 1; step < 40; ++step) {
    for (optim::LambdaLR& schedule : stepped) schedule.step();
    optim::SGD resumed = sgd_at(0.3);
    ScheduleList set = chain_on(resumed);
    std::reverse(set.begin(), set.end());
    for (optim::LambdaLR& schedule : set) schedule.set_step(step);
    EXPECT_EQ(resumed.learning_rate(), unbroken.learning_rate());
  }
}

TEST(Schedules, GoOnFromARateSetByHandAsPyTorchsDo) {
  const auto after_setting = [](const auto& make) {
    optim::SGD sgd = sgd_at(1);
    optim::LambdaLR schedule = make(sgd);
    schedule.step();
    const double first = sgd.learning_rate();
    sgd.options().lr = 4;
    schedule.step();
    const double second = sgd.learning_rate();
    schedule.set_step(1);
    EXPECT_EQ(sgd.learning_rate(), first);
    return second;
  };
  EXPECT_NEAR(after_setting([](auto& o) { return optim::ExponentialLR(o, 0.5); }), 2, 1e-12);
  EXPECT_NEAR(after_setting([](auto& o) { return optim::LinearLR(o, 0.25, 1, 3); }), 6, 1e-12);
  EXPECT_NEAR(after_setting([](auto& o) { return optim::CosineAnnealingLR(o, 3, 0.1); }), 1.4, 1e-12);
  EXPECT_EQ(after_setting([](auto& o) { return optim::LambdaLR(o, [](int64_t step) { return step + 1; }); }), 3);
}

TEST(Schedules, ALaterOneStartsFromTheRateThatItFinds) {
  optim::SGD sgd = sgd_at(1);
  optim::CosineAnnealingLR first(sgd, 2);
  for (const int64_t step : {1, 2}) {
    first.set_step(step);
    sgd.options().lr = 8;
    expect_rates({optim::ExponentialLR(sgd, 0.5)}, {8, 4, 2});
  }
  optim::SGD copy = sgd;
  const double rate = sgd.learning_rate();
  expect_rates({optim::ExponentialLR(copy, 0.5)}, {rate, rate / 2});
  EXPECT_EQ(sgd.learning_rate(), rate);
}

TEST(Schedules, RefuseNumbersThatMakeNoRate) {
  optim::SGD sgd = sgd_at(1);
  for (const double bad : {double{INFINITY}, double{NAN}, -0.5}) {
    EXPECT_ERROR(optim::StepLR(sgd, 1, bad), "StepLR", "gamma");
    EXPECT_ERROR(optim::ExponentialLR(sgd, bad), "ExponentialLR", "gamma");
    EXPECT_ERROR(optim::LinearLR(sgd, bad, 1), "start_factor");
    EXPECT_ERROR(optim::LinearLR(sgd, 1, bad), "end_factor");
    EXPECT_ERROR(optim::CosineAnnealingLR(sgd, 1, bad), "eta_min");
  }
  EXPECT_ERROR(optim::CosineWithWarmupLR(sgd, -1, 4), "warmup_steps", "-1");
  EXPECT_ERROR(optim::CosineWithWarmupLR(sgd, 4, 4), "total_steps");
  EXPECT_EQ(sgd.learning_rate(), 1);
}

}  // namespace
}  // namespace remat::testing
