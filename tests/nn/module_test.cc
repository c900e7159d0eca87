#include <cmath>

#include "support/device_test.h"
#include "support/models.h"

namespace remat::testing {
namespace {

class Modules : public DeviceTest {};

struct Tied : nn::Module {
  nn::Linear first = register_module("first", nn::Linear(2, 2, {.bias = false}));
  nn::Linear second = register_module("second", first);
  nn::Dropout drop = register_module("drop", nn::Dropout(0.5));

  Tensor forward(const Tensor& input) override { return second(drop(first(input))); }
};

TEST(Module, ResNetsHaveTorchvisionsNamesAndSizes) {
  const examples::ResNet model(examples::resnet_config("resnet50"));
  int64_t count = 0;
  for (const Tensor& parameter : model.parameters()) count += parameter.numel();
  EXPECT_EQ(count, 25'557'032);
  const NamedTensors state = model.state_dict();
  EXPECT_EQ(state.size(), 320U);
  EXPECT_EQ(state["layer2.0.downsample.0.weight"].sizes(), (Dims{512, 256, 1, 1}));
  EXPECT_EQ(state["layer4.2.bn3.num_batches_tracked"].dtype(), kInt64);
}

TEST(Module, ASharedParameterIsOneParameterWithTwoNames) {
  const Tied model;
  EXPECT_EQ(model.parameters().size(), 1U);
  EXPECT_TRUE(model.state_dict()["first.weight"].is_same(model.state_dict()["second.weight"]));
}

TEST(Module, EvalReachesTheChildren) {
  Tied model;
  const Tensor input = ones({50, 2});
  EXPECT_NE(bits(model.forward(input)), bits(model.forward(input)));
  model.eval();
  EXPECT_EQ(bits(model.forward(input)), bits(model.forward(input)));
}

TEST(Module, MistakesAreNamed) {
  Tied model;
  EXPECT_ERROR(model.register_buffer("first", ones(1)), "first", "taken");
  EXPECT_ERROR(model.register_parameter("a.b", ones(1)), "a.b", "dot");
  EXPECT_ERROR(nn::Linear(nullptr)->forward(ones(1)), "empty");
  EXPECT_ERROR(nn::Conv2d(3, 4, 1, {.groups = 2}), "groups");
  EXPECT_ERROR(optim::SGD(model.parameters(), -1), "lr");
  EXPECT_ERROR(optim::Adam(model.parameters(), {.betas = {1, 0.5}}), "betas");
  EXPECT_ERROR(optim::SGD({model.first->weight * 2}, 1), "leaf");
  EXPECT_ERROR(optim::SGD({model.first->weight, model.second->weight}, 1), "twice");
}

TEST(Module, OptimizersRefuseOptionsThatAreNotFinite) {
  const Tensors weights{ones(1, {.requires_grad = true})};
  for (const double bad : {double{INFINITY}, double{NAN}, 1e39}) {
    EXPECT_ERROR(optim::SGD(weights, bad), "SGD", "lr", "finite");
    EXPECT_ERROR(optim::SGD(weights, {.momentum = bad}), "momentum", "finite");
    EXPECT_ERROR(optim::SGD(weights, {.dampening = bad}), "dampening", "finite");
    EXPECT_ERROR(optim::SGD(weights, {.weight_decay = bad}), "weight_decay", "finite");
    EXPECT_ERROR(optim::Adam(weights, bad), "Adam", "lr", "finite");
    EXPECT_ERROR(optim::Adam(weights, {.betas = {0.9, bad}}), "betas");
    EXPECT_ERROR(optim::AdamW(weights, {.eps = bad}), "AdamW", "eps", "finite");
    EXPECT_ERROR(optim::AdamW(weights, {.weight_decay = bad}), "weight_decay", "finite");

    optim::SGD sgd(weights, 1);
    const optim::LambdaLR schedule(sgd, [&](int64_t /*step*/) { return bad; });
    weights[0].mutable_grad() = ones(1);
    EXPECT_ERROR(sgd.step(), "lr", "finite");
    EXPECT_EQ(floats(weights[0]), Floats{1});
  }
}

TEST_P(Modules, AnOptimizerFollowsItsModelToAnotherDevice) {
  const auto train = [](Device first, Device second) {
    manual_seed(0);
    Tied model;
    optim::SGD sgd(model.parameters(), {.lr = 0.1, .momentum = 0.9});
    for (const Device device : {first, second}) {
      model.to(device);
      model.forward(ones({4, 2}, {.device = device})).sum().backward();
      sgd.step();
    }
    EXPECT_EQ(model.first->weight.grad().device(), second);
    return bits(model.parameters());
  };
  EXPECT_EQ(train(plain, remat), train(plain, plain));
}

TEST_P(Modules, OptimizersTakeTheirKnownSteps) {
  const auto two_steps = [&](auto make_optimizer) {
    Tensors weights;
    // More tensors than one launch takes.
    for (int i = 0; i < 70; ++i) weights.push_back(ones(1 + 10 * i, {.device = remat, .requires_grad = true}));
    auto optimizer = make_optimizer(weights);
    for (int step = 0; step < 2; ++step) {
      for (const Tensor& weight : weights) weight.mutable_grad() = full_like(weight, 2);
      optimizer.step();
    }
    const Tensor all = cat(weights);
    EXPECT_EQ(all.min().template item<float>(), all.max().template item<float>());
    return all.max().template item<float>();
  };
  EXPECT_FLOAT_EQ(two_steps([](const Tensors& w) { return optim::SGD(w, {.lr = 0.1, .momentum = 0.5}); }), 0.5F);
  EXPECT_FLOAT_EQ(two_steps([](const Tensors& w) { return optim::SGD(w, {.lr = 0.1, .weight_decay = 1}); }), 0.43F);
  EXPECT_NEAR(two_steps([](const Tensors& w) { return optim::Adam(w, 0.1); }), 0.8, 1e-6);
  EXPECT_NEAR(two_steps([](const Tensors& w) { return optim::AdamW(w, {.lr = 0.1, .weight_decay = 1}); }), 0.62, 1e-6);
}

TEST_P(Modules, AResNetLearns) {
  Training training(tiny_resnet(), remat);
  const AutocastGuard autocast;
  std::vector<float> losses;
  for (int step = 0; step < repeats(40, 4); ++step) {
    manual_seed(9);
    const Tensor loss = training.loss(8, 8);
    loss.backward();
    training.sgd.step();
    training.sgd.zero_grad();
    losses.push_back(loss.item<float>());
  }
  EXPECT_LT(losses.back(), losses.front() / (is_under_compute_sanitizer() ? 1 : 2));
}

ON_BOTH_DEVICES(Modules);

}  // namespace
}  // namespace remat::testing
