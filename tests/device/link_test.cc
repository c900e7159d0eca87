#include <remat/device/backend.h>

#if REMAT_WITH_CUDA
#include <cuda_runtime_api.h>

#include <algorithm>
#include <thread>

#include "support/device_test.h"

namespace remat::testing {
namespace {

using namespace internal;

class GpuLink : public DeviceTest {
 protected:
  static constexpr size_t kBytes = 64 * kMiB;

  void SetUp() override {
    DeviceTest::SetUp();
    if (IsSkipped()) return;
    backend = make_cuda_backend(0);
    backend->commit(0, kBytes);
    link = backend->make_link([this](const std::string& note) { notes += note; });
    link->set_capacity(kBytes);
  }

  // Fills the device's bytes with the value, sends them, and counts those that arrive.
  size_t arrivals(uint8_t value) {
    backend->fill(backend->base(), value, kBytes);
    const std::byte* host = link->wait({link->start_copy(Lane::kToHost, 0, 0, kBytes, {})});
    // The last byte comes last, so it is read first.
    return host[kBytes - 1] == std::byte{value} ? static_cast<size_t>(std::count(host, host + kBytes, std::byte{value}))
                                                : 0;
  }

  std::string notes;
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Link> link;
};
INSTANTIATE_TEST_SUITE_P(On, GpuLink, ::testing::Values(kCUDA), device_type_name);

TEST_P(GpuLink, AReadOnTheHostWaitsForItsCopy) {
  for (const uint8_t value : {1, 2}) EXPECT_EQ(arrivals(value), kBytes);
  EXPECT_EQ(notes, "");
}

TEST_P(GpuLink, WorkOnTheHostFollowsASendAndAFetchFollowsIt) {
  backend->fill(backend->base(), 1, kBytes);
  Link::Tickets after{};
  after[Lane::kToHost] = link->start_copy(Lane::kToHost, 0, 0, kBytes, {});
  const auto add_two = [](std::byte* host) {
    host[kBytes - 1] |= std::byte{2};
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    host[0] |= std::byte{2};
  };
  after[Lane::kOnHost] = link->start_work(add_two, kBytes, after);
  link->join(Lane::kToDevice, link->start_copy(Lane::kToDevice, 0, 0, kBytes, after));
  for (const size_t offset : {size_t{0}, kBytes - 1}) {
    std::byte seen{};
    backend->download(&seen, backend->base() + offset, 1);
    EXPECT_EQ(seen, std::byte{3}) << offset;
  }
  EXPECT_GT(link->stalled_ns().value_or(0), 0);
}

TEST_P(GpuLink, MemoryThatCannotBePinnedIsUsedAsItIs) {
  auto* pages = const_cast<std::byte*>(link->wait({}));
  // CUDA refuses to pin a range twice.
  ASSERT_EQ(cudaHostRegister(pages, kBytes, cudaHostRegisterDefault), cudaSuccess);
  EXPECT_EQ(arrivals(1), kBytes);
  ASSERT_EQ(cudaHostUnregister(pages), cudaSuccess);
  EXPECT_EQ(arrivals(2), kBytes);
  EXPECT_TRUE(has_parts(notes, {"could not be pinned", "slower"}));
}

}  // namespace
}  // namespace remat::testing
#endif
