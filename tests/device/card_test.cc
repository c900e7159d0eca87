// GPUs that the tests do not run on, as invented cards.
#include <remat/device/card.h>

#include "support/device_test.h"

namespace remat::testing {
namespace {

using internal::Card;

const Card kPascal{"GTX 1080", 6, 1, true};
const Card kVolta{"V100", 7, 0, true};
const Card kTuring{"T4", 7, 5, true};
const Card kAmpere{"A100", 8, 0, true};
const Card kBlackwell{"RTX 5090", 12, 0, true};

TEST(Cards, Bf16BeginsWithAmpere) {
  EXPECT_FALSE(kVolta.has_bf16());
  EXPECT_FALSE(kTuring.has_bf16());
  EXPECT_TRUE(kAmpere.has_bf16());
  EXPECT_TRUE(kBlackwell.has_bf16());
  EXPECT_ERROR(kTuring.require_bf16("conv2d"), "conv2d", "bfloat16", "8.0", "T4 has 7.5", "float32");
  EXPECT_NO_THROW(kAmpere.require_bf16("conv2d"));
}

TEST(Cards, AMissingOneHasNoBf16) {
  EXPECT_FALSE(cuda::is_bf16_supported(cuda::device_count()));
  EXPECT_FALSE(cuda::is_bf16_supported(-1));
}

TEST(Cards, AnOldOneIsToldWhatItNeeds) {
  EXPECT_ERROR(kPascal.require_usable_with(12), "GTX 1080", "6.1", "7.0 or later", "cpu+remat");
  EXPECT_ERROR(kVolta.require_usable_with(13), "V100", "CUDA 13", "CUDA 12", "cpu+remat");
  EXPECT_NO_THROW(kVolta.require_usable_with(12));
  for (const Card& card : {kTuring, kAmpere, kBlackwell}) EXPECT_NO_THROW(card.require_usable_with(13));
}

#if REMAT_WITH_CUDA
// GPU 0 passes for another kind of card.
class InventedCard : public ::testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_GPU();
    real_ = card();
  }
  void TearDown() override {
    if (real_) card() = *real_;
  }
  static Card& card() { return internal::card_at(0); }

 private:
  std::optional<Card> real_;
};

TEST_F(InventedCard, Bf16FollowsTheCardOn_cuda) {
  card() = kTuring;
  EXPECT_FALSE(cuda::is_bf16_supported());
  card() = kAmpere;
  EXPECT_TRUE(cuda::is_bf16_supported());
}

TEST_F(InventedCard, WithoutBf16OnlyProductsAreRefusedOn_cuda) {
  card() = kTuring;
  const ScopedContext context(kCUDA);
  const Tensor single = ones({8, 8, 8, 8}, {.device = kCUDA});
  const Tensor half = single.to(kBFloat16);
  EXPECT_ERROR(matmul(half, half), "matmul", "bfloat16", "T4 has 7.5");
  EXPECT_ERROR(conv2d(half, half), "convolution", "bfloat16", "T4 has 7.5");
  EXPECT_EQ(conv2d((half + half).to(kFloat32), single).mean().item<float>(), 1024);
  const AutocastGuard autocast;
  EXPECT_ERROR(matmul(single, single), "AutocastGuard");
}

TEST_F(InventedCard, OneThatIsTooOldIsRefusedOn_cuda) {
  card() = kPascal;
  EXPECT_ERROR(Context{kCUDA}, "GTX 1080", "7.0 or later");
}

// Enough steps for their launches to become graphs, which hold addresses.
Tensor grad_of_deep_chain(const Tensor& weight) {
  Tensor grad;
  for (int step = 0; step < 6; ++step) {
    Tensor x = weight.detach().requires_grad_(true);
    Tensor y = x;
    for (int layer = 0; layer < 24; ++layer) y = y.tanh() * 1.5;
    y.sum().backward();
    grad = x.grad();
  }
  return grad;
}

TEST_F(InventedCard, WithoutVirtualMemoryTheBitsAreTheSameOn_cuda) {
  const Tensor weight = randn(kMiB / 4);
  const ScopedContext mapped(kCUDA);
  const std::string expected = bits(grad_of_deep_chain(weight.to(kCUDA)));

  card().has_virtual_memory = false;
  const Device device = "cuda+remat";
  const ScopedContext context(device);
  EXPECT_EQ(stats(device).reserved_bytes, 0U);
  set_fusion(device, false);  // or the chain would need no memory
  set_budget(device, 16 * kMiB);
  {
    const Tensor kept = weight.to(kCUDA).to(device);
    EXPECT_EQ(bits(grad_of_deep_chain(kept)), expected);
    EXPECT_GT(stats(device).recomputations, 0U);
    empty_cache(device);
    EXPECT_EQ(stats(device).reserved_bytes, 16 * kMiB);

    const std::byte* before = context->address(0);
    set_budget(device, 64 * kMiB);
    EXPECT_NE(context->address(0), before);
    EXPECT_EQ(stats(device).reserved_bytes, 64 * kMiB);
    EXPECT_EQ(bits(grad_of_deep_chain(kept).to(kCUDA)), expected);
  }
  empty_cache(device);
  EXPECT_EQ(stats(device).reserved_bytes, 0U);
  EXPECT_EQ(ones(3, {.device = device}).sum().item<float>(), 3);
}

TEST_F(InventedCard, WithoutVirtualMemoryAFailedClaimLosesNothingOn_cuda) {
  card().has_virtual_memory = false;
  const ScopedContext context(kCUDA);
  set_budget(kCUDA, 16 * kMiB);
  const Tensor kept = ones(3, {.device = kCUDA});
  EXPECT_ERROR(context->backend().commit(0, parse_bytes("4T")), "no virtual memory management", "4.00 TiB");
  EXPECT_EQ(kept.sum().item<float>(), 3);
}
#endif

// With one card, this still crosses between its two arenas, by the same call.
TEST(Cards, TensorsCrossBetweenAllArenasOn_cuda) {
  SKIP_WITHOUT_GPU();
  const Tensor original = randn(5 * kMiB + 1);  // more than a page
  for (int index = 0; index < cuda::device_count(); ++index) {
    const Device other(kCUDA, index, true);
    const ScopedContext home(kCUDA);
    const ScopedContext away(other);
    const Tensor negated = original.to(kCUDA).to(other) * -1;
    EXPECT_EQ(bits(negated.to(kCUDA)), bits(original * -1)) << other;
  }
}

}  // namespace
}  // namespace remat::testing
