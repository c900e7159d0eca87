#pragma once

#include <gtest/gtest.h>

#include <optional>

#include "support/testing.h"

// Passes if the statement throws a remat::Error whose message has each of the parts.
#define EXPECT_ERROR(statement, ...) EXPECT_TRUE(has_parts(error_of([&] { statement; }), {__VA_ARGS__}))

#define SKIP_WITHOUT_GPU() \
  if (!gpu_is_there()) GTEST_SKIP() << "NO GPU: this CUDA test did not run"

// Runs a suite on the CPU and on the GPU.
#define ON_BOTH_DEVICES(suite) INSTANTIATE_TEST_SUITE_P(On, suite, ::testing::Values(kCPU, kCUDA), device_type_name)

namespace remat::testing {

::testing::AssertionResult has_parts(const std::string& message, std::initializer_list<std::string> parts);
// With REMAT_REQUIRE_GPU set, a missing GPU also fails the test.
bool gpu_is_there();
// It takes a millisecond over each launch, and has its own use for the heap.
bool is_under_compute_sanitizer();
inline int repeats(int usually, int under_compute_sanitizer) {
  return is_under_compute_sanitizer() ? under_compute_sanitizer : usually;
}
std::string device_type_name(const ::testing::TestParamInfo<DeviceType>& info);

// A plain and a remat device, each with a fresh context and guard bytes after every block.
class DeviceTest : public ::testing::TestWithParam<DeviceType> {
 protected:
  void SetUp() override;
  void TearDown() override;

  // For tests that count bytes exactly. Call it before making any tensor.
  void without_guards();

  Tensor on_remat(const Floats& values) const { return tensor(values).to(remat); }
  uint64_t recomputations() const { return stats(remat).recomputations; }

  // Runs the program on both devices from the same seed, and expects the same bits.
  void expect_as_plain(const std::function<Tensors(Device)>& program) const;

  const Device plain{GetParam(), 0, false};
  const Device remat{GetParam(), 0, true};
  std::optional<ScopedContext> plain_context;
  std::optional<ScopedContext> remat_context;
};

}  // namespace remat::testing
