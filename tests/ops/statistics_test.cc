// Means and variances of many values that lie far from zero, or far from the first of them.
#include <cmath>
#include <numeric>

#include "support/device_test.h"

namespace remat::testing {
namespace {

class LargeMeans : public DeviceTest {
 protected:
  // 1000.1 and 999.9 in turn, but for the first.
  static Floats level_after(float first, size_t count) {
    Floats values(count);
    for (size_t i = 0; i < count; ++i) values[i] = i % 2 == 0 ? 1000.1F : 999.9F;
    values[0] = first;
    return values;
  }

  static double mean_of(const Floats& values) {
    return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
  }

  static double variance_of(const Floats& values) {
    const double mean = mean_of(values);
    double total = 0;
    for (const float value : values) total += (value - mean) * (value - mean);
    return total / static_cast<double>(values.size());
  }

  static float first_of(const Tensor& result) { return result.flatten()[0].item<float>(); }
};
ON_BOTH_DEVICES(LargeMeans);

TEST_P(LargeMeans, AStrayFirstPixelDoesNotSpoilANorm) {
  const Tensor x = on_remat(level_after(0, size_t{1024} * 1024)).view({1, 1, 1024, 1024});
  const Tensor mean = zeros(1, {.device = remat});
  const Tensor variance = zeros(1, {.device = remat});
  EXPECT_NEAR(first_of(batch_norm(x, {}, {}, mean, variance, true, 1)), -1018.7, 0.05);
  EXPECT_NEAR(variance.item<float>(), 0.9637, 5e-5);
  EXPECT_NEAR(mean.item<float>(), 999.999, 2e-4);
  EXPECT_NEAR(first_of(group_norm(x, 1)), -1018.7, 0.05);
  EXPECT_NEAR(first_of(layer_norm(x, {1024, 1024})), -1018.7, 0.05);
}

TEST_P(LargeMeans, NormsHoldForPacksOfChannelsAndEitherDtype) {
  for (const DType dtype : {kFloat32, kBFloat16}) {
    for (const float first : {0.F, 1000.F, -1e6F}) {
      SCOPED_TRACE(::testing::Message() << dtype << " after " << first);
      Floats given = level_after(first, size_t{128} * 128);
      for (size_t i = 1; i < given.size(); i += 7) given[i] += 8;  // enough for bfloat16 to tell
      const Tensor image = on_remat(given).to(dtype).view({1, 1, 128, 128});
      const Floats values = floats(image);
      const Tensor x = image.expand({2, 8, 128, 128});
      const Tensor variance = zeros(8, {.device = remat});
      batch_norm(x, {}, {}, zeros(8, {.device = remat}), variance, true, 1);
      const double count = 2.0 * 128 * 128;
      for (const float found : floats(variance))
        EXPECT_NEAR(found / (variance_of(values) * count / (count - 1)), 1, 1e-5);
      const double expected = (values[0] - mean_of(values)) / std::sqrt(variance_of(values) + 1e-5);
      EXPECT_NEAR(first_of(group_norm(x, 2)[1][7]) / expected, 1, dtype == kFloat32 ? 1e-4 : 4e-3);
    }
  }
}

TEST_P(LargeMeans, ALevelInputNormalizesToZeros) {
  for (const float level : {1000.1F, 123456.7F, -3.3e7F}) {
    const Tensor x = on_remat(Floats(size_t{2} * 3 * 771, level)).view({2, 3, 771});
    for (const Tensor& y : {layer_norm(x, 771), group_norm(x, 1), batch_norm(x, {}, {}, {}, {}, true)})
      EXPECT_EQ(y.abs().max().item<float>(), 0) << level;
  }
}

TEST_P(LargeMeans, AveragesOfManyPixelsKeepTheirDigits) {
  const Floats values = level_after(0, size_t{1024} * 1024);
  const Tensor x = on_remat(values).view({1, 1, 1024, 1024});
  EXPECT_NEAR(x.mean().item<float>(), mean_of(values), 1e-3);
  EXPECT_NEAR(adaptive_avg_pool2d(x, 1).item<float>(), mean_of(values), 2e-3);
  EXPECT_NEAR(avg_pool2d(x, 1024).item<float>(), mean_of(values), 2e-2);
}

}  // namespace
}  // namespace remat::testing
