// Building, loading and saving a model that the host could not hold.
#include <remat/nn/modules/load_state.h>

#include "support/device_test.h"

namespace remat::testing {
namespace {

using LargeModels = DeviceTest;
ON_BOTH_DEVICES(LargeModels);

struct EveryKind : nn::Module {
  nn::Embedding embed = register_module("embed", nn::Embedding(5, 4, {.padding_idx = 0}));
  nn::Conv2d conv = register_module("conv", nn::Conv2d(2, 4, 3));
  nn::BatchNorm2d norm = register_module("norm", nn::BatchNorm2d(4));
  nn::Linear head = register_module("head", nn::Linear(4, 5));
  Tensor scale = full(4, 0.3);

  EveryKind() {
    register_parameter("scale", scale);
    head->weight = embed->weight;
  }
};

TEST_P(LargeModels, BuildingInPlaceEqualsConvertingAfterwards) {
  manual_seed(1);
  EveryKind converted;
  converted.to(kBFloat16);
  manual_seed(1);
  const nn::BuildGuard guard({.device = remat, .dtype = kBFloat16});
  const EveryKind built;
  for (const auto& [name, tensor] : built.state_dict()) {
    const Tensor expected = converted.state_dict()[name];
    EXPECT_EQ(tensor.device(), remat) << name;
    EXPECT_EQ(tensor.dtype(), expected.dtype()) << name;
    EXPECT_EQ(tensor.strides(), expected.strides()) << name;
    EXPECT_EQ(tensor.requires_grad(), expected.requires_grad()) << name;
    EXPECT_LE(relative_error(tensor.to(kFloat32) + 1, expected.to(kFloat32) + 1), GetParam() == kCPU ? 0 : 0.01)
        << name;
    EXPECT_FALSE(evict(tensor)) << name;
  }
  EXPECT_EQ(built.scale.device(), remat);
}

TEST_P(LargeModels, AGuardEndsWithItsScope) {
  const RngState before = get_rng_state();
  {
    const nn::BuildGuard guard({.device = remat, .initialize = false});
    EXPECT_EQ(floats(nn::Linear(2, 2)->weight), Floats(4, 0));
  }
  EXPECT_EQ(get_rng_state(), before);
  EXPECT_EQ(nn::Linear(2, 2)->weight.device(), Device(kCPU));
  EXPECT_ERROR(nn::BuildGuard({.dtype = kInt64}), "floating dtype");
}

TEST_P(LargeModels, WeightsStreamThroughLessMemoryThanTheyTake) {
  without_guards();
  const TemporaryFolder folder;
  const auto make_model = [&] {
    auto model = std::make_shared<nn::Module>();
    // 96 MiB. Each weight is several pieces, and the second is not in the file's layout.
    model->register_parameter("flat", zeros({3, 6 << 20}, {.device = remat}));
    model->register_parameter("filters", zeros({6, 1024, 512, 2}, {.device = remat}).permute({0, 3, 1, 2}).detach());
    return model;
  };
  const auto saved = make_model();
  for (const Tensor& weight : saved->parameters()) {
    const NoGradGuard no_grad;
    weight.copy_(arange(weight.numel(), {.dtype = kFloat32, .device = remat}).view(weight.sizes()));
  }
  save(saved, folder.path("weights"));

  const auto loaded = make_model();
  const ScopedContext host(kCPU, 0);
  set_budget(kCPU, 80 * kMiB);
  load(loaded, folder.path("weights"));
  for (const auto& [name, weight] : saved->named_parameters()) {
    EXPECT_TRUE(equal(loaded->named_parameters()[name], weight)) << name;
  }
}

TEST_P(LargeModels, AFailedReadSaysWhetherTheModelHasChanged) {
  without_guards();
  nn::Module model;
  const Tensor weight = model.register_parameter("weight", zeros(20 << 20, {.device = remat}));
  const auto load_failing_at = [&](int64_t element) {
    const auto read = [&](int64_t first, int64_t count) {
      if (first + count > element) throw Error("the disk failed");
      return ones(count);
    };
    internal::WeightSources sources;
    sources.insert("weight", {weight.sizes(), {}, read});
    return error_of([&] { internal::load_state(model, sources, {}); });
  };
  EXPECT_EQ(load_failing_at(5 << 20), "the disk failed");
  EXPECT_EQ(weight[0].item<float>(), 0);
  EXPECT_TRUE(has_parts(load_failing_at(19 << 20), {"the disk failed", "only some of the new weights"}));
}

TEST(LoadStateDict, AnUndefinedTensorIsAnErrorEvenIfNotStrict) {
  NamedTensors state;
  state.insert("weight", Tensor());
  EXPECT_ERROR(nn::Linear(2, 2)->load_state_dict(state, {.strict = false}), "undefined");
}

TEST_P(LargeModels, ACheckpointMayHoldOnlyWhatIsTrained) {
  const TemporaryFolder folder;
  const auto make_model = [&] {
    manual_seed(1);
    const nn::BuildGuard guard({.device = remat});
    auto model = std::make_shared<EveryKind>();
    model->embed->requires_grad_(false);
    return model;
  };
  const auto trained = make_model();
  optim::Adam adam(trained->parameters(), 0.1);
  (trained->norm(trained->conv(randn({2, 2, 4, 4}).to(remat))).pow(3).sum() + trained->scale.sum()).backward();
  adam.step();
  trained->conv->requires_grad_(false);
  save_checkpoint(folder.path("run"), *trained, adam, {.position = 1}, {.trained_only = true});
  const NamedTensors stored = load_weights(folder.path("run"));
  EXPECT_FALSE(stored.contains("embed.weight") || stored.contains("head.weight"));

  const auto resumed = make_model();
  optim::Adam fresh(resumed->parameters());
  EXPECT_EQ(load_checkpoint(folder.path("run"), *resumed, fresh), 1);
  EXPECT_EQ(bits(resumed->state_dict().values()), bits(trained->state_dict().values()));
  EXPECT_EQ(bits(fresh.state_dict().values()), bits(adam.state_dict().values()));

  resumed->register_parameter("new", ones(1), false);
  EXPECT_ERROR(load(resumed, folder.path("run")), "missing keys: new");
  TensorFile damaged = load_safetensors(folder.path("run"));
  damaged.metadata["frozen"] = "[1]";
  save_safetensors(damaged, folder.path("damaged"));
  EXPECT_ERROR(load(trained, folder.path("damaged")), "damaged", "list of names");
}

}  // namespace
}  // namespace remat::testing
