#include "support/device_test.h"

namespace remat::testing {
namespace {

using ParamGroups = DeviceTest;
ON_BOTH_DEVICES(ParamGroups);

Tensors leaves_on(Device device, int count) {
  manual_seed(1);
  Tensors leaves;
  for (int i = 0; i < count; ++i) leaves.push_back(randn({3, 5 + i}).to(device).requires_grad_());
  return leaves;
}

void give_gradients(const Tensors& leaves) {
  for (const Tensor& leaf : leaves) {
    leaf.mutable_grad() = {};
    leaf.pow(3).sum().backward();
  }
}

struct RowScaledOptions {
  double lr = 0.1;
};

// Its state has a shape of its own, and its rule reads the step.
class RowScaled : public optim::Optimizer {
 public:
  explicit RowScaled(optim::ParamGroups groups) : Optimizer(std::move(groups), RowScaledOptions{}) {}

 private:
  std::vector<optim::StateShape> state_shapes(const Tensor& parameter,
                                              const optim::OptimizerParamGroup& /*group*/) const override {
    return {{"rows", {parameter.size(0), 1}}};
  }
  void update(std::span<const optim::ParamUpdate> updates) override {
    for (const optim::ParamUpdate& u : updates) {
      const Tensor total = u.state["rows"].add_(u.grad.square().reshape({u.grad.size(0), -1}).mean(1, true));
      const Tensor scaled = u.grad.reshape({u.grad.size(0), -1}) * (total / u.step + 1e-3).rsqrt();
      u.parameter.sub_(scaled.view(u.grad.sizes()), u.group.learning_rate());
    }
  }
};

template <class Optimizer, class Options>
void expect_groups_to_equal_separate_optimizers(Device device, const Options& first, const Options& second) {
  const Tensors grouped = leaves_on(device, 3);
  const Tensors apart = leaves_on(device, 3);
  Optimizer both({{{grouped[0], grouped[1]}}, {{grouped[2]}, second}}, first);
  Optimizer one({apart[0], apart[1]}, first);
  Optimizer two({apart[2]}, second);
  for (int step = 0; step < 3; ++step) {
    give_gradients(grouped);
    give_gradients(apart);
    both.step();
    one.step();
    two.step();
  }
  EXPECT_EQ(bits(grouped), bits(apart));
  EXPECT_NE(bits(grouped), bits(leaves_on(device, 3)));
}

TEST_P(ParamGroups, EachFollowsItsOwnOptions) {
  expect_groups_to_equal_separate_optimizers<optim::SGD>(remat, optim::SGDOptions{.lr = 0.01, .momentum = 0.9},
                                                         optim::SGDOptions{.lr = 0.02, .weight_decay = 0.1});
  expect_groups_to_equal_separate_optimizers<optim::Adam>(remat, optim::AdamOptions{.lr = 0.01},
                                                          optim::AdamOptions{.betas = {0.5, 0.6}});
  expect_groups_to_equal_separate_optimizers<optim::AdamW>(remat, optim::AdamWOptions{.weight_decay = 0.5},
                                                           optim::AdamWOptions{.lr = 0.1, .weight_decay = 0});
}

TEST_P(ParamGroups, AStepThatRunsOutOfMemoryChangesNoGroup) {
  without_guards();
  const Tensor small = ones(4, {.device = remat, .requires_grad = true});
  const Tensor large = ones(256 * kKiB, {.device = remat, .requires_grad = true});
  optim::AdamW adam({{{small}}, {{large}, optim::AdamWOptions{.lr = 0.5}}});
  give_gradients({small, large});
  set_budget(remat, 3 * kMiB + 512 * kKiB);
  EXPECT_THROW(adam.step(), OutOfMemory);
  clear_budget(remat);
  EXPECT_EQ(floats(small), Floats(4, 1));
  adam.step();
  EXPECT_LT(small[0].item<float>(), 1);
  EXPECT_EQ(adam.state_dict()["0.step"].item<int64_t>(), 1);
}

TEST_P(ParamGroups, AUsersOptimizerResumesExactlyWhileEverythingIsEvicted) {
  const TemporaryFolder folder;
  const auto train = [&](Device device, int64_t until, bool resumes) {
    manual_seed(resumes ? 9 : 2);
    const nn::Linear model(6, 4);
    model->to(device);
    RowScaled optimizer({{{model->weight}}, {{model->bias}, RowScaledOptions{0.5}}});
    optim::ExponentialLR schedule(optimizer, 0.7);
    int64_t step = resumes ? load_checkpoint(folder.path("run"), *model, optimizer) : 0;
    for (schedule.set_step(step); step < until; ++step, schedule.step()) {
      optimizer.zero_grad();
      model(randn({5, 6}).to(device)).tanh().square().sum().backward();
      optimizer.step();
    }
    save_checkpoint(folder.path("run"), *model, optimizer, {step});
    return bits(model->parameters());
  };
  const auto unbroken = train(plain, 6, false);
  remat_context.value()->debug().evict_after_each_op = true;
  EXPECT_NE(train(remat, 3, false), unbroken);
  EXPECT_EQ(train(remat, 6, true), unbroken);
  EXPECT_GT(recomputations(), 0U);
}

std::vector<double> rates_of(const optim::Optimizer& optimizer) {
  std::vector<double> rates;
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) rates.push_back(group.learning_rate());
  return rates;
}

TEST(GroupRates, SchedulesScaleEachGroupAndOneAddedLater) {
  using RateList = std::vector<double>;
  const Tensors leaves = leaves_on(kCPU, 3);
  optim::SGD sgd({{{leaves[0]}}, {{leaves[1]}, optim::SGDOptions{.lr = 8}}}, {.lr = 1});
  optim::ExponentialLR schedule(sgd, 0.5);
  schedule.step();
  EXPECT_EQ(rates_of(sgd), (RateList{0.5, 4}));
  sgd.add_param_group({{leaves[2]}});
  EXPECT_EQ(rates_of(sgd), (RateList{0.5, 4, 0.5}));
  sgd.param_groups()[1].options<optim::SGDOptions>().lr = 32;
  schedule.step();
  EXPECT_EQ(rates_of(sgd), (RateList{0.25, 16, 0.25}));
  schedule.set_step(3);
  EXPECT_EQ(rates_of(sgd), (RateList{0.125, 1, 0.125}));
}

TEST(GroupRates, AReferenceToTheOptionsOutlastsAnAssignment) {
  const Tensors leaves = leaves_on(kCPU, 1);
  optim::SGD sgd(leaves, 1);
  const optim::SGDOptions* options = &sgd.options();
  sgd = optim::SGD({leaves}, {.lr = 2});
  ASSERT_EQ(options, &sgd.options());
  EXPECT_EQ(options->lr, 2);
}

TEST(GroupMistakes, AreNamed) {
  const Tensors leaves = leaves_on(kCPU, 3);
  EXPECT_ERROR(optim::AdamW({{{leaves[0]}}, {{leaves[1]}, optim::AdamOptions{}}}), "group 1", "another kind");
  EXPECT_ERROR(optim::SGD({{{leaves[0]}}, {{leaves[1]}, optim::SGDOptions{.lr = -1}}}), "lr cannot be negative");
  optim::Adam adam({{{leaves[0], leaves[1]}}, {{leaves[2]}, optim::AdamOptions{}}});
  EXPECT_ERROR(adam.add_param_group({{leaves[0]}}), "twice");
  EXPECT_EQ(adam.param_groups().size(), 2U);
  EXPECT_ERROR(adam.param_groups()[0].options<optim::SGDOptions>(), "another type");

  give_gradients(leaves);
  adam.step();
  optim::Adam regrouped({{{leaves[0]}}, {{leaves[1], leaves[2]}, optim::AdamOptions{}}});
  optim::Adam whole(leaves);
  EXPECT_ERROR(regrouped.load_state_dict(adam.state_dict()), "groups have 2, 1 parameters, not 1, 2");
  EXPECT_ERROR(whole.load_state_dict(adam.state_dict()), "not 3");
  whole.step();
  EXPECT_ERROR(adam.load_state_dict(whole.state_dict()), "one parameter group, not 2");
  EXPECT_ERROR(RowScaled({leaves}).load_state_dict(whole.state_dict()), "lacks 0.rows");
}

}  // namespace
}  // namespace remat::testing
