#include "support/device_test.h"

namespace remat::testing {
namespace {

using Names = std::vector<std::string>;

Names names_in(const NamedTensors& tensors) {
  Names names;
  for (const auto& item : tensors) names.push_back(item.key());
  return names;
}

// The head comes first, so tying moves the table to the front of the parameters.
struct TiedByAssignment : nn::Module {
  nn::Linear head = register_module("head", nn::Linear(2, 3));
  nn::Embedding embed = register_module("embed", nn::Embedding(3, 2));
  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(2));

  TiedByAssignment() { head->weight = embed->weight; }
  Tensor forward(const Tensor& tokens) override { return head(norm(embed(tokens))); }
};

void train_once(TiedByAssignment& model, optim::Optimizer& optimizer) {
  const Tensor tokens = tensor({0, 1, 2}).to(model.embed->weight.device());
  optimizer.zero_grad();
  cross_entropy(model.forward(tokens), tokens).backward();
  optimizer.step();
}

class Tying : public DeviceTest {
 protected:
  const TemporaryFolder folder;
  const std::string path = folder.path("file");
};
ON_BOTH_DEVICES(Tying);

TEST_P(Tying, AssignmentLeavesOneParameter) {
  TiedByAssignment model;
  model.to(remat);
  EXPECT_EQ(names_in(model.named_parameters()), (Names{"head.weight", "head.bias", "norm.weight", "norm.bias"}));
  optim::SGD sgd(model.parameters(), 0.5);
  const std::string before = bits(model.embed->weight);
  train_once(model, sgd);
  EXPECT_NE(bits(model.embed->weight), before);

  save(model, path);
  for (const char* name : {"head.weight", "embed.weight"}) {
    EXPECT_EQ(bits(load_weights(path)[name]), bits(model.embed->weight));
  }
  TiedByAssignment loaded;
  load(loaded, path);
  EXPECT_EQ(bits(loaded.parameters()), bits(model.parameters()));
}

TEST_P(Tying, ATiedModelResumesToTheSameBits) {
  std::array<TiedByAssignment, 2> models;
  std::vector<optim::Adam> optimizers;
  for (TiedByAssignment& model : models) {
    model.to(remat);
    optimizers.emplace_back(model.parameters(), 0.1);
  }
  train_once(models[0], optimizers[0]);
  save_checkpoint(path, models[0], optimizers[0], {});
  load_checkpoint(path, models[1], optimizers[1]);
  for (size_t i = 0; i < 2; ++i) train_once(models[i], optimizers[i]);
  EXPECT_EQ(bits(models[1].parameters()), bits(models[0].parameters()));
}

TEST_P(Tying, TheUnusedWeightIsFreed) {
  without_guards();
  const nn::Linear first(64, 64, {.bias = false});
  const nn::Linear second(64, 64, {.bias = false});
  const nn::Sequential model(first, second);
  model->to(remat);
  second->weight = first->weight;
  EXPECT_EQ(model->parameters().size(), 1U);
  EXPECT_EQ(stats(remat).resident_bytes, first->weight.nbytes());
}

TEST_P(Tying, EveryLayerFollowsItsMembers) {
  const auto check = [&](const auto& first, const auto& second) {
    const nn::Sequential model(first, second);
    const size_t untied = model->parameters().size();
    second->weight = first->weight;
    EXPECT_EQ(model->parameters().size(), untied - 1) << first->name();
    first->weight = ones_like(first->weight).requires_grad_();
    model->to(remat);
    EXPECT_EQ(first->weight.device(), remat);
    EXPECT_TRUE(model->state_dict()["0.weight"].is_same(first->weight));
  };
  check(nn::Linear(2, 2), nn::Linear(2, 2));
  check(nn::Embedding(2, 2), nn::Embedding(2, 2));
  check(nn::Conv2d(2, 2, 1), nn::ConvTranspose2d(2, 2, 1));
  check(nn::BatchNorm2d(2), nn::GroupNorm(1, 2));
  check(nn::GroupNorm(1, 2), nn::BatchNorm2d(2));
  check(nn::LayerNorm(2), nn::RMSNorm(2));
}

TEST_P(Tying, BuffersAndBiasesCanBeSharedAddedAndRemoved) {
  const nn::BatchNorm2d first(2);
  const nn::BatchNorm2d second(2, {.affine = false});
  const nn::Sequential model(first, second);
  second->running_mean = first->running_mean;
  second->bias = zeros(2).requires_grad_();
  first->weight = Tensor();
  model->to(remat);
  EXPECT_EQ(names_in(model->named_parameters()), (Names{"0.bias", "1.bias"}));
  EXPECT_EQ(model->buffers().size(), 5U);
  EXPECT_EQ(second->running_mean.device(), remat);
  EXPECT_EQ(second->bias.device(), remat);
}

TEST_P(Tying, DifferentValuesForOneTensorAreRefused) {
  TiedByAssignment model;
  model.to(remat);
  const Names before = bits(model.parameters());
  TiedByAssignment untied;
  untied.head->weight = ones({3, 2});
  save(untied, path);
  for (const bool strict : {true, false}) {
    EXPECT_ERROR(load(model, path, {.strict = strict}), path, "head.weight", "embed.weight", "different values");
  }
  optim::SGD sgd(model.parameters());
  save_checkpoint(path, untied, sgd, {});
  EXPECT_ERROR(load_checkpoint(path, model, sgd), "head.weight", "embed.weight");
  EXPECT_EQ(bits(model.parameters()), before);
}

TEST_P(Tying, ViewsOfOneTensorMustAgreeWhereTheyOverlap) {
  nn::Module model;
  const Tensor whole = model.register_buffer("whole", zeros({2, 2}, {.device = remat}));
  model.register_buffer("turned", whole.t());
  model.register_buffer("first", whole[0]);
  model.register_buffer("second", whole[1]);
  const auto load_with = [&](const Floats& turned, const Floats& second) {
    NamedTensors state;
    state.insert("first", tensor({1.F, 2.F}));
    state.insert("whole", tensor({1.F, 2.F, 3.F, 4.F}).view({2, 2}));
    state.insert("turned", tensor(turned).view({2, 2}));
    state.insert("second", tensor(second));
    model.load_state_dict(state);
  };
  EXPECT_ERROR(load_with({1, 2, 3, 4}, {3, 4}), "whole and turned");
  EXPECT_ERROR(load_with({1, 3, 2, 4}, {3, 5}), "whole and second");
  EXPECT_EQ(floats(whole), Floats(4, 0));
  load_with({1, 3, 2, 4}, {3, 4});
  EXPECT_EQ(floats(whole), (Floats{1, 2, 3, 4}));
}

TEST(Replacing, AComputedWeightLeavesItsOriginalAsTheParameter) {
  const nn::Linear layer(2, 2, {.bias = false});
  const Tensor original = layer->weight;
  {
    const NoGradGuard no_grad;
    layer->weight = original * 2;
    EXPECT_EQ(layer->parameters().size(), 1U);
  }
  layer->weight = original * 2;
  EXPECT_TRUE(layer->parameters().at(0).is_same(original));
}

TEST(Replacing, ASubmoduleNeedsReplaceModuleAndSaysSo) {
  TiedByAssignment model;
  const auto warning = [&] {
    ::testing::internal::CaptureStderr();
    model.parameters();
    return ::testing::internal::GetCapturedStderr();
  };
  nn::Linear cursor = model.head;
  cursor = nn::Linear(1, 1);
  EXPECT_EQ(warning(), "");
  model.head = model.replace_module("head", nn::Linear(2, 5));
  EXPECT_EQ(warning(), "");
  EXPECT_TRUE(model.parameters()[0].is_same(model.head->weight));

  model.head = nn::Linear(2, 7);
  EXPECT_TRUE(has_parts(warning(), {"\"head\"", "replace_module"}));
  EXPECT_EQ(warning(), "");
  EXPECT_ERROR(model.replace_module("tail", cursor), "no module \"tail\"");
}

TEST(Replacing, ASequentialRunsTheNewModule) {
  const nn::BatchNorm2d norm(2);
  const nn::Sequential model(norm, nn::ReLU());
  const Tensor input = randn({4, 2});
  model->replace_module("1", nn::SiLU());
  EXPECT_EQ(bits(model(input)), bits(silu(norm(input))));
  model->replace_module("0", nn::Identity());
  EXPECT_EQ(bits(model(input)), bits(silu(input)));
  EXPECT_TRUE(model->parameters().empty());
}

// Release 0.1 saved these after one train_once() with SGD's momentum.
std::string early_file(const char* name) {
  return std::filesystem::path(__FILE__).replace_filename("release_0.1") / name;
}

TEST_P(Tying, TheFirstReleasesWeightsLoadWithoutTheUnusedOne) {
  for (const char* name : {"tied.safetensors", "tied.checkpoint"}) {
    const NamedTensors saved = load_weights(early_file(name));
    ASSERT_NE(bits(saved["head.weight"]), bits(saved["embed.weight"]));
    TiedByAssignment model;
    model.to(remat);
    load(model, early_file(name));
    EXPECT_EQ(bits(model.parameters()),
              bits({saved["embed.weight"], saved["head.bias"], saved["norm.weight"], saved["norm.bias"]}));
  }
}

TEST_P(Tying, TheFirstReleasesCheckpointResumesAsItDidThere) {
  TiedByAssignment model;
  model.to(remat);
  optim::SGD sgd(model.parameters(), {.lr = 0.5, .momentum = 0.9});
  EXPECT_EQ(load_checkpoint(early_file("tied.checkpoint"), model, sgd), 1);
  train_once(model, sgd);
  const NamedTensors expected = load_weights(early_file("tied_a_step_later.safetensors"));
  for (const char* name : {"embed.weight", "head.bias", "norm.weight", "norm.bias"}) {
    EXPECT_LT(relative_error(model.state_dict()[name].cpu(), expected[name]), 1e-4) << name;
  }
}

TEST_P(Tying, TheFirstReleasesCheckpointOfAListMadeByHandKeepsItsPositions) {
  TiedByAssignment model;
  model.to(remat);
  const Tensors list{model.embed->weight, model.head->bias, model.norm->weight, model.norm->bias};
  optim::Adam saved(list);
  train_once(model, saved);
  save_checkpoint(path, model, saved, {});
  TensorFile file = load_safetensors(path);
  ASSERT_EQ(file.metadata.erase("revision"), 1U);
  save_safetensors(file, path);
  optim::Adam resumed(list);
  load_checkpoint(path, model, resumed);
  EXPECT_EQ(bits(resumed.state_dict().values()), bits(saved.state_dict().values()));
}

TEST_P(Tying, ADryRunLoadsATiedModel) {
  save(TiedByAssignment(), path);
  const Forecast forecast = dry_run(remat, [&] {
    const auto model = std::make_shared<TiedByAssignment>();
    model->to(remat);
    model->to(kBFloat16);
    load(model, path);
    EXPECT_EQ(model->parameters().size(), 4U);
    return [model, this] { model->forward(tensor({0, 1}).to(remat)); };
  });
  EXPECT_GT(forecast.peak_bytes(), 0U);
}

}  // namespace
}  // namespace remat::testing
