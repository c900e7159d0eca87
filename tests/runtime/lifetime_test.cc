// Nothing grows without bound, and nothing is left behind.
#include <malloc.h>
#include <pthread.h>

#include "support/device_test.h"
#include "support/models.h"

namespace remat::testing {
namespace {

class Lifetimes : public DeviceTest {
 protected:
  // These run very many tiny ops, which guards and poison would make several times as many launches.
  void without_checks() { (*remat_context)->debug() = {}; }
};

void on_small_stack(std::function<void()> action) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 512 * kKiB);
  pthread_t thread{};
  const auto run = [](void* function) -> void* {
    (*static_cast<std::function<void()>*>(function))();
    return nullptr;
  };
  ASSERT_EQ(pthread_create(&thread, &attributes, run, &action), 0);
  pthread_join(thread, nullptr);
  pthread_attr_destroy(&attributes);
}

TEST_P(Lifetimes, ALongChainNeedsNoStack) {
  const int length = repeats(300'000, 300);
  without_checks();
  // With no limit on the depth, the whole chain is recomputed and destroyed at once.
  for (const uint32_t depth_limit : {internal::Engine::kDefaultDepthLimit, UINT32_MAX}) {
    (*remat_context)->engine().set_depth_limit(depth_limit);
    reset_stats(remat);
    on_small_stack([&] {
      const Tensor zero = zeros({}, {.device = remat, .requires_grad = true});
      Tensor sum = zero;
      for (int i = 0; i < length; ++i) sum = sum + 1;
      EXPECT_TRUE(evict(sum));
      EXPECT_EQ(sum.item<float>(), length);
      EXPECT_EQ(recomputations(), depth_limit == UINT32_MAX ? length : length % depth_limit);
      sum.backward();
      EXPECT_EQ(zero.grad().item<float>(), 1);
    });
  }
}

TEST_P(Lifetimes, ALongRunLevelsOff) {
  without_checks();
  set_budget(remat, 64 * kKiB);
  const nn::Linear model(8, 8);
  model->to(remat);
  optim::SGD sgd(model->parameters(), {.lr = 0.01, .momentum = 0.9});
  Tensor average = model->weight.detach().clone();
  Tensor running_loss = zeros({}, {.device = remat});
  Tensor seen = zeros(8, {.device = remat});
  struct Level {
    size_t lineage = 0, unevictable = 0, heap = 0;
  };
  std::array<Level, 2> highest{};
  const uint32_t shortening = is_under_compute_sanitizer() ? 16 : 1;
  (*remat_context)->engine().set_depth_limit(internal::Engine::kDefaultDepthLimit / shortening);
  for (uint32_t step = 0; step < 10'000 / shortening; ++step) {
    const Tensor batch = randn({4, 8}).to(remat);
    const Tensor loss = model(batch).square().mean();
    if (step % 10 != 9) loss.backward();
    sgd.step();
    sgd.zero_grad();
    running_loss = running_loss * 0.9 + loss.detach() * 0.1;
    average = average * 0.99 + model->weight.detach() * 0.01;
    seen = seen + batch.sum(0);
    const Stats now = stats(remat);
    Level& level = highest.at(step < 2000 / shortening ? 0 : 1);
    level = {std::max(level.lineage, now.lineage_ops), std::max(level.unevictable, now.unevictable_bytes),
             std::max(level.heap, mallinfo2().uordblks)};
  }
  EXPECT_LE(highest[1].lineage, highest[0].lineage);
  EXPECT_LE(highest[1].unevictable, highest[0].unevictable);
  if (is_under_compute_sanitizer()) return;
  EXPECT_LE(highest[1].heap, highest[0].heap + kMiB);
}

TEST_P(Lifetimes, ModelsComeAndGo) {
  set_budget(remat, 32 * kMiB);
  for (int round = 0; round < repeats(50, 2); ++round) {
    Training(tiny_resnet(), remat).step(2, 8);
    ASSERT_EQ(stats(remat).resident_bytes, 0U);
    ASSERT_EQ((*remat_context)->engine().lineage().value_count(), 0U);
  }
  EXPECT_GT(stats(remat).reserved_bytes, 0U);
  empty_cache(remat);
  EXPECT_EQ(stats(remat).reserved_bytes, 0U);
  EXPECT_EQ(ones(3, {.device = remat}).sum().item<float>(), 3);
}

TEST_P(Lifetimes, EmptyCacheKeepsLiveTensors) {
  set_fusion(remat, false);
  const Tensor kept = arange(1000, {.device = remat});
  zeros(20 * kMiB, {.device = remat});
  const uint64_t before = stats(remat).reserved_bytes;
  empty_cache(remat);
  EXPECT_LE(stats(remat).reserved_bytes + 64 * kMiB, before);
  EXPECT_EQ(kept.sum().item<int64_t>(), 499'500);
}

TEST_P(Lifetimes, ATensorInAStaticLetsTheProcessExitCleanly) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto exit_holding_a_tensor = [&] {
    static Tensor survivor;  // made before the device is, so destroyed after it
    survivor = (ones(3, {.device = remat, .requires_grad = true}) * 2).exp();
    std::exit(0);
  };
  EXPECT_EXIT(exit_holding_a_tensor(), ::testing::ExitedWithCode(0), "");
}

ON_BOTH_DEVICES(Lifetimes);

}  // namespace
}  // namespace remat::testing
