#include <absl/strings/str_join.h>

#include <remat/ops/attention/cudnn_attention.h>

#include <cmath>
#include <random>
#include <set>

#include "support/device_test.h"
#include "support/gradients.h"

namespace remat::testing {
namespace {

using internal::FusionPlatform;
using internal::FusionRequest;

std::string notes_on(Device device) { return absl::StrJoin(stats(device).notes, "\n"); }

class AttentionPaths : public DeviceTest {};
ON_BOTH_DEVICES(AttentionPaths);

TEST_P(AttentionPaths, ABiasGetsItsGradient) {
  const Tensor bias = on_remat({0, 0}).requires_grad_();
  const Tensor keys = zeros({2, 1}, {.device = remat});
  scaled_dot_product_attention(keys.narrow(0, 0, 1), keys, on_remat({0, 1}).view({2, 1}), bias).sum().backward();
  EXPECT_EQ(floats(bias.grad()), (Floats{-0.25, 0.25}));
}

TEST_P(AttentionPaths, ABroadcastBiasAgreesWithAttentionWrittenOut) {
  const auto random = [&](const Dims& sizes) { return randn(sizes, {.device = remat}); };
  const Tensor unseen = arange(135, {.device = remat}) > arange(131, {.device = remat}).unsqueeze(1);
  for (const Dims& sizes : {Dims{135}, Dims{131, 135}, Dims{3, 1, 135}, Dims{3, 131, 135}, Dims{2, 1, 1, 135},
                            Dims{2, 1, 3, 131, 135}, Dims{2, 2, 3, 131, 135}, Dims{131, 1}, Dims{}}) {
    for (const bool causal : {false, true}) {
      SCOPED_TRACE(::testing::Message() << sizes << (causal ? " causal" : ""));
      const Tensors inputs{random({2, 2, 3, 131, 4}), random({2, 3, 135, 4}), random({135, 5}), random(sizes)};
      const Tensors got = with_gradients(
          inputs, [&](const Tensors& x) { return scaled_dot_product_attention(x[0], x[1], x[2], x[3], 0, causal); });
      const Tensors wanted = with_gradients(inputs, [&](const Tensors& x) {
        const Tensor scores = matmul(x[0], x[1].transpose(-2, -1)) / 2 + x[3];
        return matmul((causal ? scores.masked_fill(unseen, -INFINITY) : scores).softmax(-1), x[2]);
      });
      for (size_t i = 0; i < got.size(); ++i) {
        ASSERT_EQ(got[i].sizes(), wanted[i].sizes());
        EXPECT_LT((got[i] - wanted[i]).abs().max().item<float>(), 2e-4) << i;
      }
    }
  }
}

// The lengths and windows lie on both sides of a block's edges, and some queries see nothing.
TEST_P(AttentionPaths, AWindowAndDocumentsAgreeWithTheMaskWrittenOut) {
  std::mt19937 random(2);
  const auto one_of = [&](const Dims& choices) { return choices[random() % choices.size()]; };
  const TensorOptions here{.device = remat};
  for (int trial = 0; trial < repeats(24, 4); ++trial) {
    const bool has_documents = trial % 3 == 0;
    const int64_t queries = one_of({1, 127, 129, 400});
    const int64_t keys = has_documents ? queries : one_of({1, 128, 290, 400});
    const int64_t window = one_of({1, 2, 9, 128, 129, 399, 400});
    const bool causal = random() % 2 == 0;
    SCOPED_TRACE(::testing::Message() << queries << " x " << keys << " in " << window << ", trial " << trial);
    const Tensor documents = has_documents ? (rand({2, keys}, here) < 0.02).cumsum(1) : Tensor();
    Tensor seen = (arange(queries, here).unsqueeze(1) - arange(keys, here)).abs() < window;
    if (has_documents) seen = logical_and(seen, documents.view({2, 1, keys, 1}) == documents.view({2, 1, 1, keys}));
    const Tensors inputs{randn({2, 4, queries, 3}, here), randn({2, 2, keys, 3}, here), randn({2, 2, keys, 5}, here),
                         randn({queries, keys}, here)};
    const Tensors got = with_gradients(inputs, [&](const Tensors& x) {
      return attention(x[0], x[1], x[2], {x[3], 0, causal, {}, true, window, documents});
    });
    const Tensors wanted = with_gradients(inputs, [&](const Tensors& x) {
      const Tensor group = tensor({0, 0, 1, 1}, here);
      return scaled_dot_product_attention(x[0], x[1].index_select(1, group), x[2].index_select(1, group),
                                          where(seen, x[3], -INFINITY), 0, causal);
    });
    for (size_t i = 0; i < got.size(); ++i) EXPECT_LT((got[i] - wanted[i]).abs().max().item<float>(), 2e-4) << i;
  }
}

// With equal scores and the identity for values, the result is the weights. A window moves the blocks' first keys.
TEST_P(AttentionPaths, DropoutKeepsItsShareOfTheSameWeightsWhateverTheBlocks) {
  const Tensor equal = zeros({2, 300, 8}, {.device = remat});
  const Tensor offsets = arange(300, {.device = remat}).unsqueeze(1) - arange(300, {.device = remat});
  const auto kept_in = [&](int64_t window) {
    manual_seed(1);
    return attention(equal, equal, (offsets == 0).to(kFloat32), {.dropout_p = 0.25, .window = window}) > 0;
  };
  const Tensor kept = kept_in(300);
  const auto share = [](const Tensor& flags) { return flags.to(kFloat32).mean().item<float>(); };
  EXPECT_NEAR(share(kept), 0.75, 0.01);
  for (const auto& [dim, shift] : {std::pair{0, 1}, {1, 1}, {1, 8}, {1, 16}, {1, 128}, {2, 1}, {2, 8}, {2, 16}})
    EXPECT_NEAR(share(logical_and(kept.slice(dim, shift), kept.slice(dim, 0, -shift))), 0.75 * 0.75, 0.01) << dim;
  EXPECT_EQ(bits(kept_in(50)), bits(logical_and(kept, offsets.abs() < 50)));
}

TEST_P(AttentionPaths, MistakesInTheOptionsAreNamed) {
  const Tensor query = zeros({1, 6, 5, 8}, {.device = remat});
  const Tensor key = query.narrow(1, 0, 4);
  EXPECT_ERROR(attention(query, key, key, {}), "set enable_gqa");
  EXPECT_ERROR(attention(query, key, key, {.enable_gqa = true}), "multiple", "[1, 4, 5, 8]");
  EXPECT_ERROR(attention(query, query, query, {.window = 0}), "window must be positive");
  EXPECT_ERROR(attention(query, query, query, {.documents = arange(5, {.device = remat})}), "[batch, positions]",
               "[5]");
}

TEST_P(AttentionPaths, EmptyDimensionsGiveZerosOrPlainAverages) {
  const auto attend = [&](int64_t batch, int64_t queries, int64_t keys, int64_t width, int64_t value_width) {
    const auto all_ones = [&](int64_t rows, int64_t columns) {
      return ones({batch, rows, columns}, {.device = remat});
    };
    return with_gradients({all_ones(queries, width), all_ones(keys, width), all_ones(keys, value_width)},
                          [](const Tensors& x) { return scaled_dot_product_attention(x[0], x[1], x[2]); });
  };
  EXPECT_EQ(attend(0, 2, 2, 2, 2)[0].sizes(), (Dims{0, 2, 2}));
  EXPECT_EQ(floats(attend(1, 0, 2, 2, 2)[2]), Floats(4, 0));
  EXPECT_EQ(floats(attend(1, 2, 0, 2, 2)[0]), Floats(4, 0));
  EXPECT_EQ(floats(attend(1, 2, 2, 0, 2)[0]), Floats(4, 1));
  EXPECT_EQ(floats(attend(1, 2, 2, 2, 0)[1]), Floats(4, 0));
}

TEST_P(AttentionPaths, TheCountOfOpsDoesNotGrowWithTheLength) {
  const auto ops_at = [&](int64_t length) {
    const Tensor x = randn({2, length, 8}, {.device = plain, .requires_grad = true});
    const Tensor mask = randn({length, length}, {.device = plain}) > 0;
    reset_stats(plain);
    scaled_dot_product_attention(x, x, x, mask, 0.1).sum().backward();
    uint64_t runs = 0;
    for (const OpStats& op : stats(plain).ops) runs += op.runs;
    return runs;
  };
  EXPECT_EQ(ops_at(600), ops_at(100));
}

TEST_P(AttentionPaths, ASlowerPathIsNotedWhereThereIsAFasterOne) {
  for (const int64_t length : {8, 16}) {
    const Tensor x = randn({length, 136}, {.dtype = kBFloat16, .device = remat});
    scaled_dot_product_attention(x, x, x, {}, 0.5);
  }
  const std::vector<std::string> notes = stats(remat).notes;
  EXPECT_EQ(std::set(notes.begin(), notes.end()).size(), remat.is_cuda() ? 1U : 0U);
  EXPECT_EQ(has_parts(notes_on(remat), {"attention", "slower", "dropout", "wider than 128"}), remat.is_cuda());
}

class FusedAttentionLimits : public DeviceTest {};
INSTANTIATE_TEST_SUITE_P(On, FusedAttentionLimits, ::testing::Values(kCUDA), device_type_name);

// 65,537 is prime, so cuDNN's slices overlap; and with 3 queries they must start on every fourth item.
TEST_P(FusedAttentionLimits, ABatchOrHeadsLongerThanAGridsSide) {
  if (is_under_compute_sanitizer()) GTEST_SKIP() << "too large for it";
  for (const Dims& sizes : {Dims{65'537, 1, 3, 16}, Dims{65'537, 1, 3, 136}, Dims{2, 65'537, 4, 136}}) {
    SCOPED_TRACE(::testing::Message() << sizes);
    const auto attend = [](const Tensors& x) { return scaled_dot_product_attention(x[0], x[1], x[2]); };
    Tensors narrow;
    Tensors wide;
    for (int i = 0; i < 3; ++i) {
      narrow.push_back(randn(sizes, {.dtype = kBFloat16, .device = remat}));
      wide.push_back(narrow.back().to(plain, kFloat32));
    }
    const Tensors fused = with_gradients(narrow, attend);
    EXPECT_EQ(notes_on(remat), "");
    const Tensors wanted = with_gradients(wide, attend);
    for (size_t i = 0; i < fused.size(); ++i)
      EXPECT_LT((fused[i].to(plain) - wanted[i]).abs().max().item<float>(), 0.15) << i;
  }
}

TEST_P(FusedAttentionLimits, AWideHeadGoesBackwardByBlocksAndSaysSo) {
  const auto attend = [](const Tensors& x) { return scaled_dot_product_attention(x[0], x[1], x[2]); };
  const Tensor all = randn({3, 8, 264}, {.dtype = kBFloat16, .device = remat});
  const Tensor wide = all.to(plain, kFloat32);
  const Tensors got = with_gradients({all[0], all[1], all[2]}, attend);
  EXPECT_TRUE(has_parts(notes_on(remat), {"attention", "slower"}));
  const Tensors wanted = with_gradients({wide[0], wide[1], wide[2]}, attend);
  for (size_t i = 0; i < got.size(); ++i) EXPECT_LT(relative_error(got[i], wanted[i]), 3e-2) << i;
}

// The rules would not let this width through, so cuDNN is asked directly.
TEST_P(FusedAttentionLimits, ARefusalByTheLibraryKeepsItsReason) {
  if constexpr (internal::kWithCuda) {
    const Tensor x = zeros({1, 1, 8, 264}, {.dtype = kBFloat16, .device = remat});
    internal::AttentionProblem problem{
        std::vector(internal::attention_operands::kScratch, internal::spec_of(x)), {1, false}, {{1, 1}, {1, 1}}};
    problem.operands[internal::attention_operands::kStatistics] = internal::contiguous_spec({1, 1, 8, 1}, kFloat32);
    EXPECT_TRUE(has_parts(prepare_cudnn_attention(x, problem).refusal.value_or(""), {"no kernel", "hidden_dim"}));
  }
}

constexpr FusionRequest kUsualBackward{8, 12, 1024, 1024, 64, 64, kBFloat16, false, false, true};

std::string refusal_of(const FusionRequest& request, const FusionPlatform& platform = internal::kH100Platform) {
  return why_not_fused(request, platform).value_or("fused");
}

TEST(FusionRules, FollowTheCardAndTheLibraries) {
  EXPECT_TRUE(has_parts(refusal_of(kUsualBackward, {7, 91900, 11800}), {"older than Ampere"}));
  for (const int major : {8, 9, 12}) EXPECT_EQ(refusal_of(kUsualBackward, {major, 90500, 11600}), "fused");
  EXPECT_EQ(refusal_of(kUsualBackward, {10, 91800, 11700}), "fused");
  EXPECT_TRUE(has_parts(refusal_of(kUsualBackward, {10, 91701, 11800}), {"Blackwell", "cuDNN 9.18", "9.17"}));
  EXPECT_TRUE(has_parts(refusal_of(kUsualBackward, {10, 91900, 11600}), {"Blackwell", "cudnn-frontend 1.17", "1.16"}));
  FusionRequest forward = kUsualBackward;
  forward.backward = false;
  EXPECT_EQ(refusal_of(forward, {10, 91701, 11600}), "fused");
}

TEST(FusionRules, PreferTilesButWhereOnlyCudnnHasTheCardsInstructions) {
  FusionRequest masked = kUsualBackward;
  masked.has_mask = true;
  for (const int major : {7, 8, 9, 10, 12}) {
    EXPECT_EQ(goes_by_tiles(kUsualBackward, {major, 91900, 11800}), major != 7 && major != 10);
    EXPECT_EQ(goes_by_tiles(masked, {major, 91900, 11800}), major != 7);
  }
  EXPECT_TRUE(goes_by_tiles(kUsualBackward, {10, 91701, 11800}));
  EXPECT_FALSE(goes_by_tiles(masked, {9, 91900, 11800, false}));
  EXPECT_TRUE(has_parts(refusal_of(masked, {9, 91900, 11800, false}), {"mask", "built for GPUs older than Ampere"}));
}

TEST(FusionRules, NameWhatInTheProblemRulesItOut) {
  const auto refusal_after = [](const std::function<void(FusionRequest&)>& change) {
    FusionRequest request = kUsualBackward;
    change(request);
    return refusal_of(request);
  };
  EXPECT_TRUE(has_parts(refusal_after([](FusionRequest& r) { r.dtype = kFloat32; }), {"float32"}));
  EXPECT_TRUE(has_parts(refusal_after([](FusionRequest& r) { r.has_mask = true; }), {"mask"}));
  EXPECT_TRUE(has_parts(refusal_after([](FusionRequest& r) { r.has_dropout = true; }), {"dropout"}));
  EXPECT_TRUE(has_parts(refusal_after([](FusionRequest& r) { r.value_width = 20; }), {"multiple of 8"}));
  EXPECT_TRUE(has_parts(refusal_after([](FusionRequest& r) { r.key_width = 264; }), {"wider than 256"}));
  EXPECT_TRUE(has_parts(refusal_after([](FusionRequest& r) { r.queries = r.keys = 1; }), {"one query"}));
  EXPECT_EQ(refusal_after([](FusionRequest& r) { r.queries = r.keys = 16'384; }), "fused");
  EXPECT_TRUE(has_parts(refusal_after([](FusionRequest& r) { r.queries = r.keys = 16'388; }), {"512 MiB"}));
}

TEST(FusionRules, SlicesCoverAllAndFitTheGridAndStayAligned) {
  std::mt19937_64 random(1);
  const auto up_to = [&](uint64_t bits) { return static_cast<int64_t>(1 + random() % (2U << random() % bits)); };
  const auto checked_starts = [](const internal::Slicing& slicing, int64_t size) {
    EXPECT_LE(slicing.length, 65'535);
    std::vector<int64_t> starts = slicing.starts(size);
    int64_t covered = 0;
    for (const int64_t start : starts) {
      EXPECT_TRUE(start >= 0 && start <= covered);
      covered = start + slicing.length;
    }
    EXPECT_EQ(covered, size);
    return starts;
  };
  for (int trial = 0; trial < 500; ++trial) {
    const int64_t length = up_to(11);
    const FusionRequest request{
        up_to(18), up_to(trial % 4 == 0 ? 18 : 5), length, length, 64, 64, kBFloat16, false, false, trial % 3 != 0};
    if (refusal_of(request) != "fused") continue;
    const internal::AttentionSlices slices = slice_attention(request);
    for (const int64_t item : checked_starts(slices.batch, request.batch))
      ASSERT_EQ(item * request.heads * length % 4, 0) << trial;
    for (const int64_t head : checked_starts(slices.heads, request.heads)) ASSERT_EQ(head * length % 4, 0) << trial;
  }
  EXPECT_EQ(internal::slice_attention({65'537, 1, 4, 4, 64, 64}).batch.starts(65'537),
            (std::vector<int64_t>{0, 32'768}));
}

// The planner's time grows with the ops and their values, so 32 such layers must stay a small step.
TEST(MaskedAttention, OfALargeModelIsAFewOpsForEachLayer) {
  const Device gpu = "cuda+remat";
  constexpr uint64_t kLayers = 32;
  const Forecast forecast = dry_run(gpu, [&] {
    const Tensor mask = ones({4096, 4096}, {.dtype = kBool, .device = gpu});
    return [=] {
      Tensor x = zeros({1, 32, 4096, 128}, {.dtype = kBFloat16, .device = gpu, .requires_grad = true});
      for (uint64_t layer = 0; layer < kLayers; ++layer) x = scaled_dot_product_attention(x, x, x, mask);
      x.sum().backward();
    };
  });
  const uint64_t runs = forecast.profile().total.runs;
  EXPECT_GE(runs, 2 * kLayers);
  ASSERT_LE(runs, 20 * kLayers);
  EXPECT_LT(forecast.smallest_budget(), forecast.peak_bytes());
}

// A dry run of a GPU takes the same paths, so this needs none.
TEST(SlowerPaths, AreNotedWithTheirReasons) {
  const Device gpu = "cuda+remat";
  const auto notes_after = [&](const std::function<void()>& step) {
    std::string notes;
    dry_run(gpu, [&] {
      return [&] {
        step();
        notes = notes_on(gpu);
      };
    });
    return notes;
  };
  const auto narrow = [&](const Dims& sizes) { return zeros(sizes, {.dtype = kBFloat16, .device = gpu}); };
  const auto attend = [&](int64_t length, int64_t width, const Tensor& mask) {
    const Tensor x = narrow({length, width}).requires_grad_();
    scaled_dot_product_attention(x, x, x, mask).sum().backward();
  };
  EXPECT_EQ(notes_after([&] { attend(32'768, 128, narrow(32'768)); }), "");
  EXPECT_EQ(notes_after([&] { attend(64, 256, {}); }), "");
  EXPECT_TRUE(has_parts(notes_after([&] { attend(64, 256, narrow(64)); }), {"attention runs", "slower", "mask"}));
  const auto notes_with = [&](const AttentionOptions& options) {
    return notes_after([&] {
      attention(narrow({1, 4, 64, 256}), narrow({1, 2, 64, 256}), narrow({1, 2, 64, 256}), options);
    });
  };
  EXPECT_EQ(notes_with({.enable_gqa = true, .window = 64}), "");
  EXPECT_TRUE(has_parts(notes_with({.enable_gqa = true, .window = 63}), {"sliding window"}));
  EXPECT_TRUE(has_parts(notes_after([&] {
                          const Tensor x = narrow({1, 1, 64, 256});
                          attention(x, x, x, {.documents = zeros({1, 64}, {kInt64, gpu})});
                        }),
                        {"packed documents"}));
  EXPECT_TRUE(has_parts(notes_after([&] { attend(32'768, 256, {}); }), {"attention's backward pass", "512 MiB"}));
  EXPECT_EQ(notes_after([&] { linear(narrow({4096, 768}), narrow({50'304, 768})); }), "");
  EXPECT_EQ(notes_after([&] { linear(narrow({64, 768}), narrow({10, 768})); }), "");
  EXPECT_TRUE(has_parts(notes_after([&] {
                          linear(narrow({4096, 768}), narrow({50'257, 768}));
                        }),
                        {"matmul", "multiples of 8"}));
}

}  // namespace
}  // namespace remat::testing
