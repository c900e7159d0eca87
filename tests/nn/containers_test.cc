#include "support/device_test.h"

namespace remat::testing {
namespace {

using NameList = std::vector<std::string>;

struct TwoHeads : nn::Module {
  nn::Linear shared{2, 2};
  nn::ModuleList layers = register_module("layers", nn::ModuleList(shared, nn::ReLU()));
  nn::ModuleDict heads = register_module("heads", nn::ModuleDict({{"wide", nn::Linear(2, 5).ptr()}}));

  TwoHeads() { heads->update({{"same", shared.ptr()}}); }
};

TEST(Containers, NameTheirChildrenAsPyTorchDoes) {
  const TwoHeads model;
  EXPECT_EQ(model.named_modules().keys(), (NameList{"", "layers", "layers.0", "layers.1", "heads", "heads.wide"}));
  EXPECT_EQ(model.heads->named_modules("top", false).keys(), (NameList{"top.wide", "top.same"}));
  EXPECT_EQ(model.named_children().keys(), (NameList{"layers", "heads"}));
  EXPECT_EQ(model.state_dict().keys(), (NameList{"layers.0.weight", "layers.0.bias", "heads.wide.weight",
                                                 "heads.wide.bias", "heads.same.weight", "heads.same.bias"}));
  EXPECT_EQ(model.modules()[0].get(), &model);
}

TEST(Containers, GiveTheirChildrenByTypeAndFollowReplacements) {
  const TwoHeads model;
  const Tensor x = ones({1, 2});
  EXPECT_EQ(bits(model.layers->holder<nn::Linear>(0)(x)), bits(model.heads["same"]->forward(x)));
  EXPECT_TRUE(model.layers->at<nn::LinearImpl>(0).weight.is_same(model.shared->weight));
  EXPECT_ERROR(model.layers->at<nn::Linear>(1), "\"1\" is a ReLU");
  EXPECT_ERROR(model.layers[2], "no module 2 among 2");
  EXPECT_ERROR(model.heads["narrow"], "narrow");

  model.layers->replace_module("1", nn::Linear(2, 3));
  model.heads->insert("wide", nn::Linear(2, 7));
  model.layers->extend(*model.layers);
  EXPECT_EQ(model.layers->holder(3)(x).size(1), 3);
  EXPECT_EQ(model.heads->at<nn::Linear>("wide").bias.size(0), 7);
  EXPECT_EQ(model.state_dict()["heads.wide.bias"].size(0), 7);
  EXPECT_EQ(model.heads->keys(), (NameList{"wide", "same"}));
}

TEST(Containers, ApplyVisitsEachModuleOnceAndMayAddMore) {
  TwoHeads model;
  NameList linears;
  model.apply([&](const std::string& name, nn::Module& module) {
    if (module.as<nn::Linear>() == nullptr) return;
    linears.push_back(name);
    module.register_module("adapter", nn::Linear(2, 1));
  });
  EXPECT_EQ(linears, (NameList{"layers.0", "heads.wide"}));
  int visits = 0;
  model.apply([&](nn::Module& /*module*/) { ++visits; });
  EXPECT_EQ(visits, 8);
}

}  // namespace
}  // namespace remat::testing
