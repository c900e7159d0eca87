#include <remat/base/check.h>
#include <sys/mman.h>

#include <cstring>
#include <thread>

#include "support/device_test.h"

namespace remat::testing {
namespace {

using Phases = DeviceTest;

TEST_P(Phases, EachHasItsOwnPeak) {
  set_fusion(remat, false);
  without_guards();
  const auto bytes = [&](size_t count) {
    return zeros(static_cast<int64_t>(count), {.dtype = kUInt8, .device = remat});
  };
  Tensor first = bytes(4 * kKiB);
  Phase outer("outer", remat);
  bytes(64 * kKiB);
  Phase inner("inner", remat);
  bytes(16 * kKiB);
  reset_stats(remat);
  first = bytes(kKiB);

  const PhaseReport report = inner.finish();
  EXPECT_EQ(report.device.before_bytes, 4 * kKiB);
  EXPECT_EQ(report.device.after_bytes, kKiB);
  EXPECT_EQ(report.device.peak_bytes, 20 * kKiB);
  EXPECT_EQ(report.device.difference_bytes(), -3072);
  EXPECT_TRUE(has_parts(internal::concat(report),
                        {"inner: ", "device 4.00 KiB to 1.00 KiB (-3.00 KiB), peak 20.00 KiB", "host"}));
  EXPECT_EQ(outer.finish().device.peak_bytes, 68 * kKiB);
  EXPECT_GE(outer.finish().seconds, report.seconds);
}

TEST_P(Phases, OnePrintsAtItsEndUnlessItFails) {
  ::testing::internal::CaptureStdout();
  { const Phase phase("load", remat); }
  const auto fail = [&] {
    const Phase phase("train", remat);
    throw Error("no");
  };
  EXPECT_ERROR(fail(), "no");
  const std::string printed = ::testing::internal::GetCapturedStdout();
  EXPECT_TRUE(printed.starts_with("load: ")) << printed;
  EXPECT_EQ(printed.find("train"), std::string::npos);
}

TEST_P(Phases, TheDeviceIsDescribed) {
  const auto info = [&] { return device_info().at(remat.is_cuda() ? 1 : 0); };
  const DeviceInfo before = info();
  const Tensor held = ones(8 * kMiB, {.device = remat});
  synchronize(remat);
  const DeviceInfo after = info();
  EXPECT_EQ(device_info().size(), 1U + static_cast<size_t>(cuda::device_count()));
  EXPECT_EQ(after.device, plain);
  EXPECT_FALSE(after.name.empty());
  EXPECT_EQ(after.reserved_bytes - before.reserved_bytes, stats(remat).reserved_bytes);
  EXPECT_GT(after.free_bytes, 0U);
  EXPECT_LE(after.free_bytes + 32 * kMiB, after.total_bytes);
}

ON_BOTH_DEVICES(Phases);

TEST(Phase, ItsThreadSeesHostMemoryComeAndGo) {
  const auto hold = [](size_t bytes) {
    void* range = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    std::memset(range, 1, bytes);
    std::this_thread::sleep_for(std::chrono::milliseconds(300));
    munmap(range, bytes);
  };
  // The second peak is below the process's highest.
  for (const size_t bytes : {128 * kMiB, 64 * kMiB}) {
    Phase phase("load", kCPU);
    hold(bytes);
    const PhaseReport report = phase.finish();
    EXPECT_GT(report.host.peak_bytes, std::min(report.host.before_bytes, report.host.after_bytes) + bytes * 3 / 4);
    EXPECT_GE(report.seconds, 0.3);
  }
}

}  // namespace
}  // namespace remat::testing
