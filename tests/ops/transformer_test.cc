#include <algorithm>
#include <cmath>
#include <random>

#include "models/gpt.h"
#include "support/device_test.h"
#include "support/gradients.h"

namespace remat::testing {
namespace {

class Transformers : public DeviceTest {
 protected:
  // The most memory that forward and backward take, beyond what is there before.
  size_t extra_peak(const std::function<Tensor()>& loss) const {
    reset_stats(plain);
    const size_t before = stats(plain).resident_bytes;
    loss().backward();
    return stats(plain).peak_bytes - before;
  }
};
ON_BOTH_DEVICES(Transformers);

TEST_P(Transformers, AttentionsMemoryIsLinearInTheLength) {
  const auto peak_at = [&](int64_t length) {
    const Tensor x = randn({length, 8}, {.device = plain, .requires_grad = true});
    return extra_peak([&] { return scaled_dot_product_attention(x, x, x).sum(); });
  };
  const size_t shorter = peak_at(256);
  EXPECT_LE(peak_at(1024), 5 * shorter);
}

TEST_P(Transformers, TheFusedLossNeverHoldsAllTheLogits) {
  const Tensor x = randn({1024, 8}, {.device = plain, .requires_grad = true});
  const Tensor weight = randn({1001, 8}, {.device = plain, .requires_grad = true});
  const Tensor labels = randint(1001, 1024, {.device = plain});
  EXPECT_LT(extra_peak([&] { return linear_cross_entropy(x, weight, labels); }), sizeof(float) * 1024 * 1001 / 2);
}

TEST_P(Transformers, ABadIndexIsNamedAndTheDeviceGoesOn) {
  const Tensor table = randn({4, 8}).to(remat);
  const Tensor bad = tensor({1, 4}).to(remat);
  EXPECT_ERROR(floats(embedding(table, bad)), "index 4", "size 4");
  EXPECT_ERROR(floats(table.gather(1, bad.view({1, 2}) - 2)), "index -1", "size 8");
  EXPECT_EQ(floats(table.index_select(0, bad - 1)[1]), floats(table[3]));
}

// The runs begin and end off the edges of each level of sums. Small integers add up exactly in any order.
TEST_P(Transformers, LongRunsOfOneIndexAddUpEachRowOnce) {
  const std::vector<int64_t> run_lengths{1, 31, 32, 0, 33, 1024, 7, 2049, 40000, 64, 3};
  std::vector<int64_t> keys;
  for (size_t key = 0; key < run_lengths.size(); ++key)
    keys.insert(keys.end(), run_lengths[key], static_cast<int64_t>(key));
  std::ranges::shuffle(keys, std::mt19937(0));
  const auto count = static_cast<int64_t>(keys.size());
  const auto length = static_cast<int64_t>(run_lengths.size());
  const Tensor index = tensor(keys).to(remat);
  for (const int64_t width : {1, 8}) {
    const Tensor rows = randint(7, {2, count, width}, {.device = remat});
    const std::vector<float> added = floats(rows.to(kFloat32));
    std::vector<float> expected(static_cast<size_t>(2 * length * width));
    for (int64_t at = 0; at < rows.numel(); ++at)
      expected[(at / (count * width) * length + keys[at / width % count]) * width + at % width] += added[at];

    const Tensor table = zeros({2, length, width}, {.device = remat, .requires_grad = true});
    table.index_select(1, index).backward(rows.to(kFloat32));
    EXPECT_EQ(floats(table.grad()), expected);
    const Tensor counts = zeros(table.sizes(), {.dtype = kInt64, .device = remat});
    EXPECT_EQ(floats(counts.scatter_add(1, index.view({1, count, 1}).expand(rows.sizes()), rows).to(kFloat32)),
              expected);
  }
}

TEST_P(Transformers, MistakesNameTheShapes) {
  const Tensor x = zeros({2, 3, 4}, {.device = remat});
  const Tensor labels = zeros({2, 3}, {.dtype = kInt64, .device = remat});
  EXPECT_ERROR(embedding(x[0], x), "int64", "float32");
  EXPECT_ERROR(x.gather(0, labels), "gather", "[2, 3]", "[2, 3, 4]");
  EXPECT_ERROR(layer_norm(x, 3), "layer_norm", "[3]", "[2, 3, 4]");
  EXPECT_ERROR(group_norm(x, 2), "2 groups", "[2, 3, 4]");
  EXPECT_ERROR(scaled_dot_product_attention(x, x.transpose(1, 2), x), "[2, 4, 3]");
  EXPECT_ERROR(scaled_dot_product_attention(x, x, x, x), "mask", "[2, 3, 3]");
  EXPECT_ERROR(linear_cross_entropy(x, x[0].t(), labels), "[4, 3]");
  EXPECT_ERROR(x.split_with_sizes({1, 1}, 1), "split", "[2, 3, 4]");
  EXPECT_ERROR(pad(x, {4, 0}, "reflect"), "reflect", "size 4");
  EXPECT_ERROR(pad(x, {1, 1}, "mirror"), "mirror", "circular");
  EXPECT_ERROR(where(x, x, x), "bool");
  EXPECT_ERROR(conv3d(x, x), "conv3d", "D, H, W");
  EXPECT_ERROR(conv_transpose2d(x, x.unsqueeze(0).expand({2, 2, 3, 4}), {}, 1, 0, 1), "output_padding");
}

TEST_P(Transformers, AGptTrainsToTheSameBitsUnderABudget) {
  size_t peak = 0;
  expect_as_plain([&](Device device) {
    examples::Gpt model(
        {.layers = 4, .width = 64, .context = 64, .vocabulary = 37, .dropout = device.is_cpu() ? 0.1 : 0});
    model.to(device);
    if (device == remat) set_budget(device, peak * 2 / 3);
    optim::AdamW adam(model.parameters());
    for (int step = 0; step < 3; ++step) {
      const AutocastGuard autocast(device.is_cuda());
      const Tensor tokens = randint(37, {2, 8, 64}).to(device);
      model.loss(tokens[0], tokens[1]).backward();
      nn::utils::clip_grad_norm_(model.parameters(), 0.1);
      adam.step();
      adam.zero_grad();
    }
    peak = stats(device).peak_bytes;
    return model.parameters();
  });
  EXPECT_GT(recomputations(), 0U);
}

TEST_P(Transformers, SwigluHasTheBitsOfItsTwoOps) {
  for (const DType dtype : {kFloat32, kBFloat16, kFloat16}) {
    for (const Dims& sizes : {Dims{64, 8}, Dims{7, 3}, Dims{0, 2}}) {
      const Tensors inputs{randn(sizes, {dtype, remat}) * 4, randn(sizes, {dtype, remat})};
      EXPECT_EQ(bits(with_gradients(inputs, [](const Tensors& x) { return swiglu(x[0], x[1]); })),
                bits(with_gradients(inputs, [](const Tensors& x) { return silu(x[0]) * x[1]; })));
    }
  }
}

class FusedAttention : public DeviceTest {};
INSTANTIATE_TEST_SUITE_P(On, FusedAttention, ::testing::Values(kCUDA), device_type_name);

// The wide heads are cuDNN's. Its backward pass runs on slices of the batch for one shape, and of the heads for the
// other.
TEST_P(FusedAttention, PackedAgreesWithFloat32AndRepeatsItsBits) {
  for (const Dims& sizes : {Dims{2, 1000, 3, 4, 64}, Dims{4, 2048, 3, 16, 192}, Dims{1, 8192, 3, 4, 256}}) {
    const Tensor qkv = randn(sizes, {.dtype = kBFloat16, .device = plain});
    const auto run = [&](const Tensor& values) {
      const Tensor leaf = values.detach().requires_grad_();
      const Tensor result = packed_attention(leaf, 0, true);
      result.backward(values.select(2, 0));
      return Tensors{result.detach(), leaf.grad()};
    };
    reset_stats(plain);
    const Tensors fused = run(qkv);
    const std::vector<OpStats> ops = stats(plain).ops;
    EXPECT_EQ(std::count_if(ops.begin(), ops.end(), [](const OpStats& op) { return op.name.starts_with("attention"); }),
              2);
    const Tensors again = run(qkv);
    const Tensors wide = run(qkv.to(kFloat32));
    for (size_t i = 0; i < 2; ++i) {
      EXPECT_TRUE(equal(fused[i], again[i]));
      EXPECT_LT(std::sqrt(((fused[i] - wide[i]).square().sum() / wide[i].square().sum()).item<float>()), 1e-2);
    }
  }
}

}  // namespace
}  // namespace remat::testing
