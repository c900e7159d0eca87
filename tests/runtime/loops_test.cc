// Loops that users write. Whatever fits a plain device fits a remat one, and nothing piles up.
#include "support/device_test.h"

namespace remat::testing {
namespace {

// Each calls `tick` after every iteration, and returns its state.
using Tick = std::function<void()>;
using Loop = std::function<Tensors(Device, const Tick& tick)>;

Tensors states_fed_by_uploads(Device device, const Tick& tick) {
  Tensors states;
  for (int i = 0; i < 8; ++i) states.push_back(zeros(256, {.device = device}));
  for (int step = 0; step < 64; ++step, tick()) {
    Tensor x = randn(256).to(device);
    for (Tensor& h : states) x = h = tanh(h + x);
  }
  return states;
}

Loop generation(int layers, int64_t width, int tokens) {
  return [=](Device device, const Tick& tick) {
    const Tensor weight = (randn({width, width}) / 4).to(device);
    Tensors caches(static_cast<size_t>(2 * layers));
    for (int token = 0; token < tokens; ++token, tick()) {
      Tensor x = randn({1, width}).to(device);
      for (size_t layer = 0; layer < caches.size(); layer += 2) {
        Tensor& keys = caches[layer];
        Tensor& values = caches[layer + 1];
        const Tensor key = matmul(x, weight);
        keys = token == 0 ? key : cat({keys, key});
        values = token == 0 ? x.tanh() : cat({values, x.tanh()});
        x = x + matmul(matmul(x, keys.t()).softmax(1), values);
      }
    }
    return caches;
  };
}

Tensors momentum_by_hand(Device device, const Tick& tick) {
  const Tensor p = randn(kMiB / 4).to(device).requires_grad_();
  const Tensor m = zeros_like(p);
  for (int step = 0; step < repeats(24, 8); ++step, tick()) {
    p.sum().backward();
    const NoGradGuard no_grad;
    m.mul_(0.9).add_(p.grad());
    p.sub_(m, 0.01);
    p.mutable_grad() = Tensor();
  }
  return {p, m};
}

Tensors student_and_teacher(Device device, const Tick& tick) {
  Tensors student;
  Tensors teacher;
  for (int layer = 0; layer < 12; ++layer) {
    student.push_back((randn({16, 16}) / 4).to(device).requires_grad_());
    teacher.push_back(student.back().detach().clone());
  }
  const auto forward = [](const Tensors& weights, Tensor x) {
    for (const Tensor& weight : weights) x = matmul(x, weight).tanh();
    return x;
  };
  optim::SGD sgd(student, {.lr = 0.1});
  Tensor centre = zeros({1, 16}, {.device = device});
  for (int step = 0; step < repeats(60, 3); ++step, tick()) {
    const Tensor x = randn({512, 16}).to(device);
    const Tensor y = forward(teacher, x);
    (forward(student, x) - (y - centre)).square().mean().backward();
    sgd.step();
    sgd.zero_grad();
    const NoGradGuard no_grad;
    for (size_t i = 0; i < teacher.size(); ++i) teacher[i].mul_(0.9).add_(student[i], 0.1);
    centre = centre * 0.9 + y.mean(0, true) * 0.1;
  }
  teacher.push_back(centre);
  return teacher;
}

Tensors buffer_filled_in_parts(Device device, const Tick& tick) {
  const Tensor out = zeros({repeats(1000, 100), 256}, {.device = device});
  for (int64_t i = 0; i < out.size(0); ++i, tick()) out[i].copy_(randn(256).to(device).tanh());
  return {out};
}

// Each result is `growth` times its upload.
Loop collecting(int count, int64_t growth) {
  return [=](Device device, const Tick& tick) {
    Tensors results;
    for (int i = 0; i < count; ++i, tick()) results.push_back(randn(256).to(device).expand({growth, 256}).tanh());
    return results;
  };
}

Tensors buffer_overwritten_whole(Device device, const Tick& tick) {
  const Tensor buffer = zeros(kMiB / 4, {.device = device});
  Tensors sums;
  for (int step = 0; step < 4; ++step, tick()) sums.push_back(buffer.normal_().sum());
  return sums;
}

Tensors input_refilled_in_place(Device device, const Tick& tick) {
  const Tensor input = randn(256).to(device);
  Tensors results;
  for (int step = 0; step < 20; ++step, tick()) results.push_back(input.mul_(0.9).expand({8, 256}).tanh());
  return results;
}

class Loops : public DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    if (IsSkipped()) return;
    without_guards();
    (*remat_context)->debug().modelled_costs = true;
  }

  static std::vector<std::string> run(
      const Loop& loop, Device device, const Tick& tick = [] {}) {
    manual_seed(1);
    reset_stats(device);
    return bits(loop(device, tick));
  }

  void expect_to_fit_as_on_plain(const Loop& loop) const {
    const std::vector<std::string> expected = run(loop, plain);
    const size_t peak = stats(plain).peak_bytes;
    for (const size_t percent : {100, 104, 130, 200, 400}) {
      set_budget(remat, peak * percent / 100);
      EXPECT_EQ(run(loop, remat), expected) << percent << "%";
      EXPECT_EQ(stats(remat).evictions + recomputations(), 0U) << percent << "%";
    }
  }

  // The last half of the loop reaches no higher than the first.
  void expect_to_level_off(const Loop& loop) const {
    std::vector<Stats> by_iteration;
    run(loop, remat, [&] { by_iteration.push_back(stats(remat)); });
    const std::span<const Stats> all(by_iteration);
    for (const auto field : {&Stats::resident_bytes, &Stats::lineage_ops}) {
      const auto highest = [&](std::span<const Stats> part) { return std::ranges::max(part, {}, field).*field; };
      EXPECT_LE(highest(all.subspan(all.size() / 2)), highest(all.first(all.size() / 2)));
    }
    EXPECT_EQ(recomputations(), 0U);
  }
};

TEST_P(Loops, StatesFedByUploadsFitAndLevelOff) {
  expect_to_level_off(states_fed_by_uploads);
  expect_to_fit_as_on_plain(states_fed_by_uploads);
}

TEST_P(Loops, GenerationWithACacheFits) { expect_to_fit_as_on_plain(generation(4, 16, repeats(400, 10))); }

TEST_P(Loops, MomentumByHandFitsAndLevelsOff) {
  expect_to_level_off(momentum_by_hand);
  EXPECT_LT(stats(remat).peak_bytes, 5 * kMiB);
  expect_to_fit_as_on_plain(momentum_by_hand);
}

TEST_P(Loops, ABufferFilledInPartsFitsAndLevelsOff) {
  expect_to_level_off(buffer_filled_in_parts);
  expect_to_fit_as_on_plain(buffer_filled_in_parts);
}

TEST_P(Loops, CollectedResultsFit) {
  for (const int64_t growth : {1, 4, 64}) expect_to_fit_as_on_plain(collecting(50, growth));
}

TEST_P(Loops, WritesNeedNoSecondCopy) {
  expect_to_fit_as_on_plain(buffer_overwritten_whole);
  expect_to_fit_as_on_plain(input_refilled_in_place);
}

TEST_P(Loops, AMovingAverageTeacherWorksInEveryLargerBudget) {
  const std::vector<std::string> expected = run(student_and_teacher, plain);
  for (const size_t percent : {45, 79, 99, 100, 104}) {
    set_budget(remat, stats(plain).peak_bytes * percent / 100);
    EXPECT_EQ(run(student_and_teacher, remat), expected) << percent << "%";
    EXPECT_EQ(recomputations() == 0, percent >= 100) << percent << "%";
  }
}

// On its way past the budget, such a program looks like one that just fits.
TEST_P(Loops, ResultsFromSmallUploadsStayEvictableAtEveryBudget) {
  const Loop loop = collecting(24, 256);
  const std::vector<std::string> expected = run(loop, plain);
  for (size_t beyond = 0; beyond <= 10 * kKiB; beyond += kKiB) {
    set_budget(remat, 2 * kMiB + beyond);
    size_t unevictable = 0;
    EXPECT_EQ(run(loop, remat, [&] { unevictable = stats(remat).unevictable_bytes; }), expected) << beyond;
    EXPECT_LT(unevictable, kMiB) << beyond;
  }
}

TEST_P(Loops, ALowerBudgetThatThePlainDeviceMeetsEvictsNothing) {
  const Tensors results = collecting(20, 2)(remat, [] {});
  set_budget(remat, 40 * kKiB);
  EXPECT_TRUE(std::ranges::all_of(results, is_resident));
}

TEST_P(Loops, ACacheThatOutgrowsTheBudgetFailsWithLittleWork) {
  if (is_under_compute_sanitizer()) GTEST_SKIP() << "it takes too many launches to fill the budget";
  (*remat_context)->debug().poison = false;
  (*remat_context)->debug().modelled_costs = true;  // the work allowed grows with the kernels' time
  set_budget(remat, kMiB);
  EXPECT_THROW(run(generation(30, 64, 400), remat), OutOfMemory);
  EXPECT_LT((*remat_context)->engine().lineage().work(), 100'000'000U);
  EXPECT_NO_THROW(run(generation(30, 64, 4), remat));
}

TEST_P(Loops, WhatIsSetAsideIsCountedAndComesBack) {
  const Loop loop = collecting(24, 256);
  const std::vector<std::string> expected = run(loop, plain);
  set_budget(remat, 2 * kMiB + 4 * kKiB);  // eight results fit, but not their uploads
  manual_seed(1);
  start_profile(remat);
  Tensors results = loop(remat, [] {});
  EXPECT_GT(stop_profile(remat).total.evictions, 0U);
  EXPECT_GT(stats(remat).set_aside_bytes, 0U);
  EXPECT_EQ(bits(results), expected);
  results.clear();
  EXPECT_EQ(stats(remat).set_aside_bytes, 0U);
}

// The chain is only one link longer each time, but a link has a long way behind it.
TEST_P(Loops, AHistoryThatIsWideAndNotDeepIsBoundedToo) {
  constexpr uint32_t kLimit = 64;
  (*remat_context)->engine().set_depth_limit(kLimit);
  Tensor total = zeros(4, {.device = remat});
  for (int step = 0; step < 40; ++step) {
    Tensor x = randn(4, {.device = remat});
    for (int i = 0; i < 20; ++i) x = x.tanh();
    total = total + x;
    ASSERT_LE(stats(remat).lineage_ops, 3 * kLimit);
  }
}

ON_BOTH_DEVICES(Loops);

}  // namespace
}  // namespace remat::testing
