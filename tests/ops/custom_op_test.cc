#include "support/device_test.h"

namespace remat::testing {
namespace {

// It doubles its input by way of the workspace, and also gives the count of elements.
class Doubling : public CustomOp {
 public:
  std::string name() const override { return "doubling"; }
  std::vector<TensorType> outputs(const std::vector<TensorType>& inputs) const override {
    return {inputs[0], {{}, kInt64}};
  }
  size_t workspace_bytes(const std::vector<TensorType>& /*inputs*/) const override { return sizeof(float); }
  void run(const KernelCall& call) const override {
    float& factor = *static_cast<float*>(call.workspace) = 2;
    for (int64_t i = 0; i < call.inputs[0].numel; ++i)
      call.outputs[0].as<float>()[i] = factor * call.inputs[0].as<float>()[i];
    *call.outputs[1].as<int64_t>() = call.inputs[0].numel;
  }
};

class CustomOps : public DeviceTest {};
INSTANTIATE_TEST_SUITE_P(On, CustomOps, ::testing::Values(kCPU), device_type_name);

TEST_P(CustomOps, SeeContiguousInputsAndAreRecomputed) {
  const Tensors results = call(std::make_shared<Doubling>(), {on_remat({1, 2, 3, 4}).view({2, 2}).t()});
  evict_all(remat);
  EXPECT_EQ(floats(results[0]), (Floats{2, 6, 4, 8}));
  EXPECT_EQ(results[1].item<int64_t>(), 4);
  EXPECT_GT(recomputations(), 0U);
}

TEST_P(CustomOps, ThatMayDifferAreNeverEvicted) {
  struct Racy : Doubling {
    bool is_deterministic() const override { return false; }
  };
  EXPECT_FALSE(evict(call(std::make_shared<Racy>(), {on_remat({1})})[0]));
}

TEST_P(CustomOps, GetTheirSavedTensorsBack) {
  struct FromResult : Doubling {
    Tensors saved(const Tensors& /*inputs*/, const Tensors& outputs) const override { return {outputs[0]}; }
    Tensors gradient(const Tensor& grad, const Tensors& saved) const override { return {grad * saved[0]}; }
  };
  const Tensor x = on_remat({1, 2}).requires_grad_();
  const Tensor total = call(std::make_shared<FromResult>(), {x})[0].sum();
  evict_all(remat);
  total.backward();
  EXPECT_EQ(floats(x.grad()), (Floats{2, 4}));
}

struct Holding : Doubling {
  explicit Holding(Tensor tensor) : held(std::move(tensor)) {}
  Tensor held;
};

TEST_P(CustomOps, MayHoldTheLastHandleToATensor) {
  for (const Device device : {plain, remat}) {
    call(std::make_shared<Holding>(ones(3, {.device = device})), {ones(1, {.device = device})});
    EXPECT_EQ(stats(device).resident_bytes, 0U);
  }
}

TEST_P(CustomOps, ThatHoldEachOthersResultsEndWithoutRecursion) {
  const Tensor x = on_remat({1});
  const uint64_t before = stats(remat).resident_bytes;
  Tensor last = x;
  for (int i = 0; i < 20'000; ++i) last = call(std::make_shared<Holding>(last), {x})[0];
  last = Tensor();
  EXPECT_EQ(stats(remat).resident_bytes, before);
}

TEST_P(CustomOps, AndScoreFunctionsMayHoldTensors) {
  set_policy(remat, [held = on_remat({1})](const EvictionCandidate& candidate) { return candidate.cost_ns; });
  set_policy(remat, "auto");
  EXPECT_EQ(stats(remat).resident_bytes, 0U);
}

TEST_P(CustomOps, MistakesNameTheOp) {
  struct Misshapen : Doubling {
    Tensors gradient(const Tensor& grad, const Tensors& /*saved*/) const override { return {grad.narrow(0, 0, 2)}; }
  };
  struct Failing : Doubling {
    void run(const KernelCall& /*call*/) const override { throw Error("not today"); }
  };
  const Tensor x = on_remat({1, 2, 3}).requires_grad_();
  EXPECT_ERROR(call(std::make_shared<Doubling>(), {x})[0].sum().backward(), "doubling has no gradient");
  EXPECT_ERROR(call(std::make_shared<Misshapen>(), {x})[0].sum().backward(), "doubling", "[2]", "[3]");
  EXPECT_ERROR(call(std::make_shared<Doubling>(), {x, {}}), "doubling: input 1 is undefined");
  EXPECT_ERROR(call(std::make_shared<Failing>(), {x}), "not today");
}

}  // namespace
}  // namespace remat::testing
