// A recomputation never changes an answer.
#include "support/device_test.h"
#include "support/models.h"

namespace remat::testing {
namespace {

class Exactness : public DeviceTest {
 protected:
  // Evicts the tensor, and expects that reading it recomputes the same bits.
  void expect_reread(const Tensor& tensor, const std::string& expected) const {
    const uint64_t before = recomputations();
    ASSERT_TRUE(evict(tensor));
    evict_all(remat);
    ASSERT_FALSE(is_resident(tensor));
    EXPECT_EQ(bits(tensor), expected);
    EXPECT_GT(recomputations(), before);
  }
};

TEST_P(Exactness, RunningStatisticsChangeOnce) {
  const nn::BatchNorm2d norm(1);
  norm->to(remat);
  const Tensor y = norm(on_remat({1, 2, 3, 4}).view({4, 1, 1, 1}));
  const std::string trained = bits(y);
  for (int reread = 0; reread <= 3; ++reread) {
    EXPECT_FLOAT_EQ(norm->running_mean.item<float>(), 0.25F);
    EXPECT_FLOAT_EQ(norm->running_var.item<float>(), 1.0666667F);
    EXPECT_EQ(norm->num_batches_tracked.item<int64_t>(), 1);
    expect_reread(y, trained);
  }
  norm->eval();
  expect_reread(y, trained);
}

TEST_P(Exactness, BatchNormIsRecomputedFromItsSavedStatistics) {
  const Tensor x = randn({4, 8, 3, 3}).contiguous(MemoryFormat::ChannelsLast).to(remat).requires_grad_();
  const Tensor y = batch_norm_add_relu(x, {}, {}, {}, {}, {}, true);
  evict(y);
  bits(y);
  EXPECT_EQ(recomputations(), 1U);
}

TEST_P(Exactness, AnEvaluationOutlivesTheStatisticsThatItRead) {
  expect_as_plain([](Device device) {
    const nn::BatchNorm2d norm(2);
    norm->to(device);
    norm->eval();
    const Tensor y = norm(randn({3, 2}, {.device = device}));
    evict_all(device);
    norm->train();
    norm(randn({3, 2}, {.device = device}));
    evict_all(device);
    return Tensors{y, norm->running_mean};
  });
  EXPECT_GT(recomputations(), 0U);
}

TEST_P(Exactness, DropoutKeepsItsMask) {
  const Tensor x = ones(1000, {.device = remat, .requires_grad = true});
  const Tensor y = dropout(x, 0.5);
  const Tensor copy = y.detach().cpu().clone();
  const Tensor loss = (y * y).sum() / 2;
  evict_all(remat);
  loss.backward();
  EXPECT_EQ(bits(x.grad()), bits(copy * 2));
  EXPECT_GT(recomputations(), 0U);
}

TEST_P(Exactness, RecomputingADrawLeavesTheGeneratorAlone) {
  for (const bool reseed : {false, true}) {
    expect_as_plain([&](Device device) {
      const Tensor a = randn(100, {.device = device});
      evict(a);
      if (reseed) manual_seed(5);
      bits(a);
      return Tensors{a, randn(100, {.device = device})};
    });
  }
  EXPECT_EQ(recomputations(), 2U);
}

TEST_P(Exactness, AValueOutlivesEveryKindOfWriteToItsInput) {
  struct Holder : nn::Module {
    Tensor w = register_parameter("w", tensor({1.F, 2.F, 3.F}));
  };
  const std::vector<std::function<void(Holder&)>> writes{
      [](Holder& holder) { holder.w.add_(10); },
      [](Holder& holder) { holder.w[1].zero_(); },
      [](Holder& holder) {
        holder.w.copy_(tensor({7.F, 8.F, 9.F}));
      },
      [](Holder& holder) { holder.load_state_dict(Holder().state_dict()), holder.w.mul_(3); },
      [](Holder& holder) {
        NamedTensors state;
        state.insert("w", zeros(3));
        holder.load_state_dict(state);
      },
      [](Holder& holder) {
        holder.w.mutable_grad() = ones_like(holder.w);
        optim::Adam(holder.parameters(), 1).step();
      }};
  // A small dependent is recomputed before the write; a large one gets a copy of the old value.
  set_budget(remat, kMiB);
  for (const int64_t rows : {1, 10'000}) {
    for (const auto& write : writes) {
      Holder holder;
      holder.to(remat);
      const NoGradGuard no_grad;
      const Tensor y = holder.w.expand({rows, 3}) * 2;
      reset_stats(remat);
      evict(y);
      write(holder);
      EXPECT_NE(floats(holder.w), (Floats{1, 2, 3}));
      EXPECT_EQ(floats(y[-1]), (Floats{2, 4, 6}));
      EXPECT_EQ(recomputations(), 1U);
      EXPECT_EQ(stats(remat).preserved_bytes > 0, rows > 1);
    }
  }
}

TEST_P(Exactness, ViewsFollowAWriteInPlace) {
  const Tensor p = on_remat({-1, 2}).requires_grad_();
  const size_t one_block = stats(remat).resident_bytes;
  const Tensor a = 1 * p;
  const Tensor view = a.view({1, 2});
  view.relu_();
  EXPECT_EQ(stats(remat).resident_bytes, 2 * one_block);
  expect_reread(view, bits(tensor({0.F, 2.F}).view({1, 2})));
  expect_reread(a, bits(tensor({0.F, 2.F})));
  EXPECT_EQ(stats(remat).resident_bytes, 2 * one_block);
  a.sum().backward();
  EXPECT_EQ(floats(p.grad()), (Floats{0, 1}));
}

TEST_P(Exactness, AnOldVersionServesTheValuesMadeFromIt) {
  const Tensor a = on_remat({1, 2}) * 1;
  const Tensor before = a * 10;
  a.add_(5);
  const Tensor both = before + a;
  expect_reread(both, bits(tensor({16.F, 27.F})));
}

TEST_P(Exactness, AnOpKeepsItsPrecisionSettings) {
  const Tensor images = randn({2, 32, 8, 8}).to(remat);
  const Tensor weight = randn({32, 32, 3, 3}).to(remat);
  const auto compute = [&] { return linear(conv2d(images, weight).reshape({-1, 288}), weight.flatten(1)); };
  const Tensor narrow = [&] {
    const AutocastGuard autocast;
    return compute();
  }();
  EXPECT_EQ(narrow.dtype(), kBFloat16);
  expect_reread(narrow, bits(narrow));
  for (const bool tf32 : {true, false}) {
    set_allow_tf32(tf32);
    const Tensor wide = compute();
    const std::string first = bits(wide);
    set_allow_tf32(!tf32);
    const AutocastGuard autocast;
    expect_reread(wide, first);
  }
}

TEST_P(Exactness, TiesAndRepeatedIndicesResolveTheSameWayEveryTime) {
  const Tensor x = randint(2, {2, 8, 9, 9}, {.dtype = kFloat32, .device = remat, .requires_grad = true});
  const Tensor table = randn({5, 16}, {.device = remat, .requires_grad = true});
  const Tensor pooled = max_pool2d(x, 3, 1, 1);
  const Tensor rows = stack({table[1], table[3], table[1], table[1]});
  const Tensor loss = (pooled * randn_like(pooled)).sum() + (rows * randn_like(rows)).sum();
  std::vector<std::string> first;
  for (int turn = 0; turn < repeats(100, 3); ++turn) {
    x.mutable_grad() = table.mutable_grad() = Tensor();
    evict_all(remat);
    loss.backward({.retain_graph = true});
    const std::vector<std::string> now = bits({pooled, x.grad(), table.grad()});
    if (turn == 0) first = now;
    ASSERT_EQ(now, first);
  }
  EXPECT_GE(recomputations(), repeats(100, 3));
}

TEST_P(Exactness, FrozenLayersGetNoGradient) {
  expect_as_plain([](Device device) {
    const nn::Conv2d stem(3, 8, 3), middle(8, 8, 3), head(8, 4, 1);
    const nn::Sequential model(stem, nn::ReLU(), middle, nn::ReLU(), head);
    model->to(device);
    for (const Tensor& frozen : {stem->weight, stem->bias, head->weight, head->bias}) frozen.requires_grad_(false);
    const Tensor loss = model(randn({2, 3, 8, 8}).to(device)).square().mean();
    evict_all(device);
    loss.backward();
    EXPECT_FALSE(stem->weight.grad().defined() || head->weight.grad().defined());
    return Tensors{middle->weight.grad(), middle->bias.grad()};
  });
  EXPECT_GT(recomputations(), 0U);
  for (const OpStats& op : stats(remat).ops) {
    EXPECT_TRUE(!op.name.ends_with("_grad") || op.runs == 1) << op.name;
  }
}

// The depth limit ends the old version's lineage, so the new one cannot take over its block.
TEST_P(Exactness, AWriteToAPartKeepsTheRestAtTheDepthLimit) {
  (*remat_context)->engine().set_depth_limit(1);
  const Tensor x = on_remat({1, 2, 3}) * 2;
  x[1].fill_(9);
  EXPECT_EQ(floats(x), (Floats{2, 9, 6}));
  EXPECT_FALSE(evict(x));
}

TEST_P(Exactness, OneOfTwoOutputsIsRecomputed) {
  const Tensor x = on_remat({3, 9, 4, 8, 1, 2}).view({2, 3});
  uint64_t first_bytes = 0;
  for (int step = 0; step < repeats(1000, 10); ++step) {
    const auto [values, indices] = x.max(1);
    evict(step % 2 == 0 ? values : indices);
    ASSERT_TRUE(is_resident(step % 2 == 0 ? indices : values));
    ASSERT_EQ(floats(values), (Floats{9, 8}));
    ASSERT_EQ(floats(indices), (Floats{1, 0}));
    if (step == 0) first_bytes = stats(remat).resident_bytes;
    ASSERT_EQ(stats(remat).resident_bytes, first_bytes);
  }
  EXPECT_EQ(recomputations(), repeats(1000, 10));
}

TEST_P(Exactness, RecomputingOneOutputDoesNotUndoAWriteToTheOther) {
  const auto [values, indices] = on_remat({3, 9, 8, 1}).view({2, 2}).max(1);
  values.requires_grad_().detach().add_(10);
  expect_reread(indices, bits(tensor({1, 0})));
  EXPECT_EQ(floats(values), (Floats{19, 18}));
}

TEST_P(Exactness, ACopyInFlightSurvivesItsSourcesEviction) {
  constexpr int64_t kCount = 4 * kMiB;
  set_budget(remat, 40 * kMiB);
  const Tensor source = arange(kCount, {.device = remat}).to(kUInt8).to(kFloat32);
  const std::string expected = bits(source);
  for (const Device target : {plain, Device(kCPU)}) {
    const Tensor copy = source.to(target, /*non_blocking=*/true);
    evict(source);
    const Tensor flood = full(2 * kCount, NAN, {.device = remat});
    EXPECT_EQ(bits(copy), expected);
  }
  const Tensor host = source.cpu();
  const Tensor uploaded = host.to(remat, /*non_blocking=*/true);
  host.fill_(NAN);
  EXPECT_EQ(bits(uploaded), expected);
}

TEST_P(Exactness, QuestionsAboutAnEvictedTensorRecomputeNothing) {
  const Tensor y = on_remat({1, 2, 3}) * 2;
  evict(y);
  EXPECT_EQ(y.view({3, 1}).detach().sizes(), (Dims{3, 1}));
  EXPECT_EQ(y.dtype(), kFloat32);
  EXPECT_EQ(y.device(), remat);
  std::ostringstream table;
  table << stats(remat);
  EXPECT_TRUE(has_parts(table.str(), {"evictions", "recompute time", "mul"}));
  EXPECT_TRUE(has_parts(stats(remat).to_json(), {"\"format\": \"remat-stats\"", "\"version\": 1", "\"evictions\": 1"}));
  EXPECT_FALSE(is_resident(y));
  EXPECT_EQ(recomputations(), 0U);
}

TEST_P(Exactness, TheUsualOptimizerStepCopiesAndRecomputesNothing) {
  set_budget(remat, 1200 * kKiB);
  Training training(tiny_resnet(), remat);
  for (int step = 0; step < 3; ++step) {
    const Tensor logits = training.model.forward(randn({16, 3, 16, 16}).to(remat));
    const Tensor loss = cross_entropy(logits, randint(10, 16).to(remat));
    loss.backward();
    const uint64_t before = recomputations();
    training.sgd.step();
    training.sgd.zero_grad();
    EXPECT_EQ(recomputations(), before);
    EXPECT_LT(stats(remat).lineage_ops, 10U) << "only the way from the logits to the loss is left";
  }
  EXPECT_GT(recomputations(), 0U);
  EXPECT_EQ(stats(remat).preserved_bytes, 0U);
}

TEST_P(Exactness, ResNet20TrainsToTheSameBitsInTwoFifthsOfTheMemory) {
  expect_as_plain([&](Device device) {
    if (device == remat) set_budget(remat, stats(plain).peak_bytes * 2 / 5);
    const AutocastGuard autocast(device.is_cuda());
    Training training(examples::resnet_config("resnet20"), device);
    for (int step = 0; step < repeats(20, 2); ++step) training.step(device.is_cuda() ? repeats(128, 16) : 16, 32);
    return training.state();
  });
  EXPECT_GT(recomputations(), 20U);
}

ON_BOTH_DEVICES(Exactness);

}  // namespace
}  // namespace remat::testing
