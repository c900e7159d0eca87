#include "support/device_test.h"

#include <cstdlib>

namespace remat::testing {

::testing::AssertionResult has_parts(const std::string& message, std::initializer_list<std::string> parts) {
  for (const std::string& part : parts) {
    if (message.find(part) == std::string::npos) {
      return ::testing::AssertionFailure() << '"' << part << "\" is not in: " << message;
    }
  }
  return ::testing::AssertionSuccess();
}

bool gpu_is_there() {
  const bool there = cuda::is_available();
  EXPECT_TRUE(there || std::getenv("REMAT_REQUIRE_GPU") == nullptr) << "REMAT_REQUIRE_GPU is set, but there is no GPU";
  return there;
}

bool is_under_compute_sanitizer() { return std::getenv("REMAT_COMPUTE_SANITIZER") != nullptr; }

std::string device_type_name(const ::testing::TestParamInfo<DeviceType>& info) { return Device(info.param).str(); }

void DeviceTest::SetUp() {
  if (GetParam() == kCUDA) {
    SKIP_WITHOUT_GPU();
  }
  plain_context.emplace(plain);
  remat_context.emplace(remat);
  manual_seed(0);
}

void DeviceTest::TearDown() {
  set_allow_tf32(false);
  set_conv_workspace_limit(std::nullopt);
  if (!remat_context) return;
  synchronize(plain);
  synchronize(remat);
  const Stats left = stats(remat);
  EXPECT_EQ(left.resident_bytes, 0U);
  EXPECT_EQ(left.lineage_ops, 0U);
  EXPECT_LE(left.peak_bytes, left.budget_bytes);
}

void DeviceTest::without_guards() {
  (*plain_context)->debug().guard_bytes = 0;
  (*remat_context)->debug().guard_bytes = 0;
}

void DeviceTest::expect_as_plain(const std::function<Tensors(Device)>& program) const {
  manual_seed(1);
  const std::vector<std::string> expected = bits(program(plain));
  manual_seed(1);
  EXPECT_EQ(bits(program(remat)), expected);
}

}  // namespace remat::testing
