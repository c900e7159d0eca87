#include <cmath>

#include "support/device_test.h"

namespace remat::testing {
namespace {

using Keys = std::vector<std::string>;

nn::Sequential classifier(int64_t classes) {
  return nn::Sequential(nn::Linear(4, 6), nn::GELU(), nn::Linear(6, classes));
}

std::string safetensors_of(const std::string& header, const std::string& data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

TEST(Weights, Float16AndNarrowIntegersLoadByConversion) {
  const TemporaryFolder folder;
  const std::string header =
      R"({"h":{"dtype":"F16","shape":[6],"data_offsets":[0,12]},"i":{"dtype":"I8","shape":[1],"data_offsets":[12,13]}})";
  const TensorFile file = load_safetensors(
      folder.write("f", safetensors_of(header, {"\x00\x3C\x00\xC1\x01\x00\xFF\x7B\x00\xFC\x00\x7E\xFE", 13})));
  EXPECT_EQ(floats(file.tensors["h"].narrow(0, 0, 5)), (Floats{1, -2.5, 0x1p-24F, 65504, -INFINITY}));
  EXPECT_TRUE(std::isnan(floats(file.tensors["h"])[5]));
  EXPECT_EQ(file.tensors["i"].item<int64_t>(), -2);
}

TEST(Weights, ShardsLoadFromTheirIndexOrTheirFolder) {
  const TemporaryFolder folder;
  const nn::Sequential source = classifier(3);
  std::array<TensorFile, 2> shards;
  for (const auto& [name, tensor] : source->state_dict()) shards[name[0] == '0' ? 0 : 1].tensors.insert(name, tensor);
  save_safetensors(shards[0], folder.path("a.safetensors"));
  save_safetensors(shards[1], folder.path("b.safetensors"));
  EXPECT_ERROR(load_weights(folder.path()), "several");
  const auto index = [&](const std::string& last) {
    return folder.write("model.safetensors.index.json",
                        "\xEF\xBB\xBF"
                        R"({"metadata":{},"weight_map":{"0.weight":"a.safetensors",)"
                        R"("0.bias":"a.safetensors","2.weight":"b.safetensors","2.bias":)" +
                            last + "}}");
  };
  for (const std::string& path : {index(R"("b.safetensors")"), folder.path()}) {
    const nn::Sequential target = classifier(3);
    load(target, path);
    EXPECT_EQ(bits(target->parameters()), bits(source->parameters()));
    EXPECT_EQ(files_of_weights(path), (std::vector{folder.path("model.safetensors.index.json"),
                                                   folder.path("a.safetensors"), folder.path("b.safetensors")}));
  }
  EXPECT_ERROR(load_weights(index(R"("a.safetensors")")), "2.bias", "a.safetensors", "lacks");
  EXPECT_ERROR(load_weights(index(R"("c.safetensors")")), "c.safetensors", "No such file");
  EXPECT_ERROR(load_weights(index(R"("../b.safetensors")")), "2.bias", "beside it");
  EXPECT_ERROR(load_weights(index("")), "not valid JSON");
  EXPECT_ERROR(load_weights(folder.write("config.json", "{}")), "config.json", "weight_map");
}

TEST(Weights, AFolderWithTwoSetsGivesTheOneThatTransformersTakes) {
  const TemporaryFolder folder;
  const auto write = [&](const std::string& name, float value) {
    TensorFile file;
    file.tensors.insert("w", ones(1) * value);
    save_safetensors(file, folder.path(name));
  };
  write("shard.safetensors", 1);
  write("other.safetensors", 2);
  folder.write("other.safetensors.index.json", R"({"weight_map":{"w":"other.safetensors"}})");
  EXPECT_EQ(floats(load_weights(folder.path())["w"]), Floats{2});
  folder.write("model.safetensors.index.json", R"({"weight_map":{"w":"shard.safetensors"}})");
  EXPECT_EQ(floats(load_weights(folder.path())["w"]), Floats{1});
  write("model.safetensors", 3);
  EXPECT_EQ(floats(load_weights(folder.path())["w"]), Floats{3});
  EXPECT_EQ(files_of_weights(folder.path()), std::vector{folder.path("model.safetensors")});
}

TEST(Weights, ANewHeadIsNamedOrLeftAlone) {
  NamedTensors weights;
  for (const auto& [name, tensor] : classifier(3)->state_dict())
    weights.insert(name == "0.bias" ? "stray" : name, tensor);
  const nn::Sequential model = classifier(5);
  const std::vector<std::string> before = bits(model->parameters());
  EXPECT_ERROR(model->load_state_dict(weights), "missing keys: 0.bias", "unexpected keys: stray",
               "2.weight has shape [3, 6]", "[5, 6]");
  EXPECT_EQ(bits(model->parameters()), before);

  const LoadReport report = model->load_state_dict(weights, {.strict = false});
  EXPECT_EQ(report.missing_keys, Keys{"0.bias"});
  EXPECT_EQ(report.unexpected_keys, Keys{"stray"});
  EXPECT_EQ(report.mismatched_keys, (Keys{"2.weight", "2.bias"}));
  EXPECT_EQ(bits(model->parameters()), (Keys{bits(weights["0.weight"]), before[1], before[2], before[3]}));
}

TEST(Weights, ATiedWeightNeedsOnlyOneOfItsNames) {
  nn::Module model;
  const Tensor tied = model.register_parameter("head", model.register_parameter("table", zeros(2)));
  NamedTensors weights;
  weights.insert("table", ones(2));
  model.load_state_dict(weights);
  EXPECT_EQ(floats(tied), (Floats{1, 1}));
}

TEST(Weights, BatchNormLoadsWithoutItsCount) {
  const auto without = [](const std::string& left_out) {
    NamedTensors weights;
    for (const auto& [name, tensor] : nn::Sequential(nn::BatchNorm2d(2))->state_dict()) {
      if (name != left_out) weights.insert(name, tensor.detach() + 3);
    }
    return weights;
  };
  const nn::BatchNorm2d norm(2);
  const nn::Sequential model(norm);
  norm(randn({4, 2}));
  NamedTensors weights = without("0.num_batches_tracked");
  EXPECT_EQ(model->load_state_dict(weights).missing_keys, Keys{});
  EXPECT_EQ(floats(norm->running_var), (Floats{4, 4}));
  EXPECT_EQ(norm->num_batches_tracked.item<int64_t>(), 1);
  EXPECT_ERROR(model->load_state_dict(without("0.running_var")), "missing keys: 0.running_var");

  weights.insert("0.num_batches_tracked", tensor({7}));
  model->load_state_dict(weights);
  EXPECT_EQ(norm->num_batches_tracked.item<int64_t>(), 7);
}

class FineTuning : public DeviceTest {};
ON_BOTH_DEVICES(FineTuning);

TEST_P(FineTuning, FrozenParametersGetNoGradientAndNoState) {
  const nn::Linear body(4, 6);
  const nn::Sequential model(body, nn::LayerNorm(6), nn::SiLU(), nn::Linear(6, 2));
  body->requires_grad_(false);
  model->to(remat);
  const std::vector<std::string> before = bits(model->parameters());
  optim::AdamW adam(model->parameters());
  model(randn({3, 4}).to(remat)).square().sum().backward();
  adam.step();
  const std::vector<std::string> after = bits(model->parameters());
  for (size_t i = 0; i < after.size(); ++i) {
    EXPECT_EQ(after[i] == before[i], i < 2);
    EXPECT_EQ(model->parameters()[i].grad().defined(), i >= 2);
    EXPECT_EQ(adam.state_dict().contains(std::to_string(i) + ".exp_avg"), i >= 2);
  }
}

TEST_P(FineTuning, ClippingScalesAllGradientsTogetherAndCopiesNothing) {
  const Tensors parameters{on_remat({0, 0}), on_remat({0}), on_remat({0})};
  const auto clipped = [&](const auto& clip) {
    parameters[0].mutable_grad() = on_remat({3, -4});
    parameters[1].mutable_grad() = on_remat({12});
    clip();
    return cat({parameters[0].grad(), parameters[1].grad()});
  };
  const auto expect_scaled = [&](double limit, double type, double norm) {
    const Tensor grads = clipped([&] { EXPECT_NEAR(nn::utils::clip_grad_norm_(parameters, limit, type), norm, 1e-4); });
    EXPECT_LT(relative_error(grads, tensor({3.F, -4.F, 12.F}) * std::min(1.0, limit / norm)), 1e-5);
  };
  expect_scaled(1, 2, 13);
  expect_scaled(20, 2, 13);
  expect_scaled(1, 1, 19);
  expect_scaled(6, INFINITY, 12);
  EXPECT_EQ(floats(clipped([&] { nn::utils::clip_grad_value_(parameters, 3.5); })), (Floats{3, -3.5, 3.5}));
  EXPECT_EQ(stats(remat).preserved_bytes, 0U);
}

TEST_P(FineTuning, ASequentialFusesBatchNormWithTheReluAfterIt) {
  const nn::BatchNorm2d norm(3);
  const nn::Sequential model(norm, nn::ReLU(), nn::Linear(2, 2));
  model->to(remat);
  const Tensor x = randn({4, 3, 2, 2}).to(remat);
  const Tensor fused = model(x);
  for (const OpStats& op : stats(remat).ops) EXPECT_NE(op.name, "relu");
  const NamedTensors state = model->state_dict();
  EXPECT_EQ(bits(fused), bits(linear(norm(x).relu(), state["2.weight"], state["2.bias"])));
}

}  // namespace
}  // namespace remat::testing
