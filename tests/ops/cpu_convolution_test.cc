// The CPU's two ways to convolve. A batch goes to oneDNN where the build has it, and a single image to GEMM.
#include <random>

#include "support/device_test.h"

namespace remat::testing {
namespace {

struct RandomConvolution {
  explicit RandomConvolution(unsigned seed) : random(seed) {
    const bool is_3d = one_of({0, 0, 0, 1}) == 1;
    groups = one_of({1, 1, 1, 2, 16});
    const auto channels = [&] { return groups == 16 ? one_of({1, 1, 2}) : one_of({1, 3, 8, 16, 19}); };
    Dims input_sizes{one_of({4, 9, 34}), 0};
    Dims weight_sizes{groups * channels(), channels()};
    input_sizes[1] = groups * weight_sizes[1];
    for (int dimension = is_3d ? 0 : 1; dimension < 3; ++dimension) {
      weight_sizes.push_back(one_of({1, 2, 3, 3, dimension == 0 ? 1 : 5}));
      stride.push_back(one_of({1, 1, 2, 3}));
      padding.push_back(one_of({0, 1, 1, 3}));
      dilation.push_back(one_of({1, 1, 1, 2}));
      input_sizes.push_back(dilation.back() * weight_sizes.back() + (is_3d ? one_of({0, 1, 5}) : one_of({1, 12, 23})));
    }
    manual_seed(seed);
    input = randn(input_sizes);
    weight = randn(weight_sizes);
  }

  int64_t one_of(std::initializer_list<int64_t> choices) { return choices.begin()[random() % choices.size()]; }

  // The result, and the gradients of half its squares.
  Tensors passes(const Tensor& images, Device device = Device(kCPU)) const {
    const Tensor x = images.to(device).detach().requires_grad_();
    const Tensor w = weight.to(device).detach().requires_grad_();
    const Tensor y = x.dim() == 5 ? conv3d(x, w, {}, stride, padding, dilation, groups)
                                  : conv2d(x, w, {}, stride, padding, dilation, groups);
    y.backward(y.detach());
    return {y.detach(), x.grad(), w.grad()};
  }

  std::mt19937 random;
  int64_t groups;
  Dims stride, padding, dilation;
  Tensor input, weight;
};

TEST(CpuConvolution, ABatchGivesWhatItsImagesGiveAlone) {
  const ScopedContext context{Device(kCPU)};
  for (unsigned seed = 0; seed < 40; ++seed) {
    const RandomConvolution conv(seed);
    std::array<Tensors, 3> alone;
    for (const Tensor& image : conv.input.split(1)) {
      const Tensors results = conv.passes(image);
      for (size_t pass = 0; pass < 3; ++pass) alone.at(pass).push_back(results[pass]);
    }
    const Tensors together = conv.passes(conv.input);
    EXPECT_LT(relative_error(together[0], cat(alone[0])), 1e-5) << seed;
    EXPECT_LT(relative_error(together[1], cat(alone[1])), 1e-5) << seed;
    EXPECT_LT(relative_error(together[2], stack(alone[2]).sum(0)), 1e-5) << seed;
  }
}

// The guard bytes after the workspace would tell.
TEST(CpuConvolution, AStridedPointwiseKernelOfFewChannelsStaysInItsWorkspace) {
  const ScopedContext context{Device(kCPU)};
  for (const int64_t channels : {1, 3}) {
    const Tensor weight = ones({2, channels, 1, 1}).requires_grad_();
    conv2d(ones({64, channels, 32, 18}), weight, {}, 2).sum().backward();
    EXPECT_EQ(floats(weight.grad()), Floats(2 * channels, 64 * 16 * 9));
  }
}

// In a budget that is nearly full, a convolution has the workspace for one thread alone.
TEST(CpuConvolution, TheWorkspaceHasNoSayInTheBits) {
  const Device limited(kCPU, 0, true);
  for (unsigned seed = 0; seed < 10; ++seed) {
    const ScopedContext context(limited);
    const RandomConvolution conv(seed);
    const std::vector<std::string> expected = bits(conv.passes(conv.input, limited));
    size_t budget = stats(limited).peak_bytes;
    const std::string error = error_of([&] {
      for (;; budget -= budget / 4) {
        set_budget(limited, budget);
        EXPECT_EQ(bits(conv.passes(conv.input, limited)), expected) << seed << " in " << budget;
      }
    });
    EXPECT_TRUE(has_parts(error, {"out of memory"}));
  }
}

}  // namespace
}  // namespace remat::testing
