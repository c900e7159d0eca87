// The library's fused attention against the blockwise way in float32, which the op table checks against PyTorch.
#include <remat/device/backend.h>
#include <remat/device/card.h>

#include <limits>
#include <random>

#include "support/device_test.h"
#include "support/gradients.h"

namespace remat::testing {
namespace {

internal::Card& first_card() {
  if constexpr (internal::kWithCuda) return internal::card_at(0);
  throw Error("this build has no CUDA");
}

// The parameter says whether to use Hopper's instructions. For Ampere's, a later card poses as a consumer Blackwell.
class TiledAttention : public ::testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_GPU();
    internal::Card& card = first_card();
    if (card.major < 8 || (GetParam() && card.major != 9)) GTEST_SKIP() << "NO GPU with these instructions";
    context_.emplace(gpu, kGuardBytes);
    real_major_ = std::exchange(card.major, GetParam() || card.major == 8 ? card.major : 12);
  }
  void TearDown() override {
    if (real_major_ == 0) return;
    synchronize(gpu);
    first_card().major = real_major_;
  }

  // The inputs are the query, the key, the value and perhaps a bias.
  void expect_as_in_float32(const Tensors& inputs, const AttentionOptions& options) const {
    const auto attend = [&](const Tensors& x) {
      manual_seed(5);
      AttentionOptions all = options;
      if (x.size() > 3) all.attn_mask = x[3];
      return attention(x[0], x[1], x[2], all);
    };
    reset_stats(gpu);
    const Tensors got = with_gradients(inputs, attend);
    for (const OpStats& op : stats(gpu).ops) EXPECT_FALSE(op.runs > 0 && op.name.starts_with("blockwise"));
    EXPECT_EQ(bits(got), bits(with_gradients(inputs, attend)));
    Tensors wide;
    for (const Tensor& input : inputs) wide.push_back(input.to(kFloat32));
    const Tensors wanted = with_gradients(wide, attend);
    const auto norm = [](const Tensor& x) { return x.square().sum().sqrt().item<float>(); };
    for (size_t i = 0; i < got.size(); ++i) {
      ASSERT_EQ(got[i].sizes(), wanted[i].sizes());
      // Where a query sees one key, some gradients are 0 but for the result's rounding.
      const float noise = i == 0 ? 0 : 0.01F * norm(wanted[3]);
      EXPECT_LE(norm(got[i] - wanted[i]), 0.02F * norm(wanted[i]) + noise) << "result " << i;
    }
  }

  const Device gpu = kCUDA;
  const TensorOptions here{.device = gpu};

 private:
  std::optional<ScopedContext> context_;
  int real_major_ = 0;
};
INSTANTIATE_TEST_SUITE_P(On, TiledAttention, ::testing::Bool(),
                         [](const auto& test) { return test.param ? "hopper_cuda" : "ampere_cuda"; });

TEST_P(TiledAttention, EveryMixOfOptionsAgreesWithFloat32AndRepeatsItsBits) {
  std::mt19937 random(3);
  const auto one_of = [&](const Dims& choices) { return choices[random() % choices.size()]; };
  const auto one_in = [&](unsigned count) { return random() % count == 0; };
  for (int trial = 0; trial < repeats(150, 12); ++trial) {
    SCOPED_TRACE(::testing::Message() << "trial " << trial);
    const DType dtype = one_in(2) ? kBFloat16 : kFloat16;
    const int64_t batch = one_of({1, 3});
    const int64_t heads = one_of({1, 6});
    const int64_t groups = heads == 1 ? 1 : one_of({1, 2, 6});
    const bool has_documents = one_in(3);
    const int64_t queries = one_of({1, 63, 64, 130, 385, 600});
    const int64_t keys = has_documents ? queries : one_of({1, 64, 65, 193, 600});
    const int64_t width = one_of({8, 64, 80, 128});
    Tensors inputs{randn({batch, queries, heads, width}, {dtype, gpu}).transpose(1, 2),
                   randn({batch, groups, keys, width}, {dtype, gpu}),
                   randn({batch, groups, keys, one_in(4) ? 24 : width}, {dtype, gpu})};
    AttentionOptions options{.dropout_p = one_in(3) ? 0.2 : 0, .is_causal = one_in(2), .enable_gqa = true};
    if (one_in(8)) options.scale = one_in(2) ? -0.1 : 0;
    if (one_in(3)) options.window = one_of({2, 64, 65, 200});
    // A document's number may come again later.
    if (has_documents) options.documents = ((rand({batch, keys}, here) < 0.01).cumsum(1) - 2).abs();
    const Dims sizes{one_of({1, batch}), one_of({1, heads}), one_of({1, queries}), one_in(8) ? 1 : keys};
    const Tensor unpadded = arange(sizes[3], here) < rand({sizes[0], sizes[1], 1, 1}, here) * sizes[3];
    const int64_t kind = one_of({0, 1, 2, 3, 4});
    if (kind == 1) options.attn_mask = unpadded.expand(sizes);
    if (kind == 2) options.attn_mask = rand(sizes, here) < 0.7;
    if (kind == 3) inputs.push_back(where(unpadded, zeros(sizes, here), -INFINITY).to(dtype));
    if (kind == 4) inputs.push_back(randn(sizes, {one_in(2) ? kFloat32 : kBFloat16, gpu}));
    expect_as_in_float32(inputs, options);
  }
}

// More than 32 steps, and enough tiles that a crew serves a whole group and the bias's sums take several launches.
TEST_P(TiledAttention, ManyTilesAgreeWithFloat32) {
  if (is_under_compute_sanitizer()) GTEST_SKIP() << "too large for it";
  for (const int64_t width : {64, 128}) {
    const auto heads = [&](int64_t count) { return randn({3, count, 2200, width}, {kBFloat16, gpu}); };
    expect_as_in_float32({heads(14), heads(7), heads(7)}, {.is_causal = true, .enable_gqa = true});
    expect_as_in_float32({heads(14), heads(7), heads(7), randn({2200, 2200}, here)}, {.enable_gqa = true});
  }
}

// Models mask with such numbers, and a query of the padding then has them on all of its keys.
TEST_P(TiledAttention, AHugeBiasOnAllKeysLeavesEvenWeights) {
  const auto heads = [&] { return randn({1, 2, 100, 64}, {kBFloat16, gpu}); };
  const Tensor is_hidden = logical_or(arange(100, here) < 30, arange(100, here).unsqueeze(1) < 30);
  for (const float lowest : {-1e12F, std::numeric_limits<float>::lowest()})
    expect_as_in_float32({heads(), heads(), heads(), where(is_hidden, lowest, zeros({100, 100}, here))}, {});
}

TEST_P(TiledAttention, DroppingAllGivesZeros) {
  const Tensor x = randn({1, 2, 300, 64}, {kBFloat16, gpu});
  for (const Tensor& result :
       with_gradients({x, x, x}, [](const Tensors& y) { return attention(y[0], y[1], y[2], {.dropout_p = 1}); }))
    EXPECT_EQ(result.abs().max().item<float>(), 0);
}

// A dry run of a GPU takes the same path, so this needs none.
TEST(TiledAttentionsMemory, IsLinearInTheLengthWithEveryOption) {
  const Device gpu = "cuda+remat";
  const auto peak_at = [&](int64_t length) {
    const std::function<void()> step = [=] {
      const auto leaf = [&](const Dims& sizes) { return zeros(sizes, {kBFloat16, gpu, true}); };
      attention(leaf({1, 32, length, 128}), leaf({1, 8, length, 128}), leaf({1, 8, length, 128}),
                {leaf({32, 1, length}), 0.1, true, {}, true, 4000, zeros({1, length}, {kInt64, gpu})})
          .sum()
          .backward();
      EXPECT_EQ(stats(gpu).notes, std::vector<std::string>());
    };
    return static_cast<double>(dry_run(gpu, [&] { return step; }).peak_bytes());
  };
  EXPECT_NEAR(peak_at(131'072) / peak_at(4096), 32, 0.5);
}

}  // namespace
}  // namespace remat::testing
