#include "training/progress_line.h"

#include "support/device_test.h"

namespace remat::testing {
namespace {

TEST(ProgressLine, TellsWhenTheDeviceWaitsForData) {
  const ScopedContext context{Device(kCPU)};
  examples::ProgressLine line(Device(kCPU), 0, 3, 1, "images");
  const auto text_at = [&](int64_t step, double data_seconds) {
    ::testing::internal::CaptureStdout();
    line.show(step, 0, data_seconds);
    return ::testing::internal::GetCapturedStdout();
  };
  EXPECT_TRUE(text_at(1, 1000).ends_with(" evictions\n")) << "every run waits for its first batch";
  EXPECT_TRUE(text_at(2, 2000).ends_with(" evictions  waiting for data 100% of the time\n"));
  EXPECT_TRUE(text_at(3, 2000).ends_with(" evictions\n"));
}

}  // namespace
}  // namespace remat::testing
