#include <remat/device/links.h>

#if REMAT_WITH_CUDA
#include <cuda_runtime_api.h>

#include <algorithm>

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
    link = make_cuda_link(*backend, 0, [this](const std::string& note) { notes += note; });
    link->set_capacity(kBytes);
  }

  // Fills the device's bytes with the value, sends them, and counts those that arrive.
  size_t arrivals(uint8_t value) {
    backend->fill(backend->base(), value, kBytes);
    const Link::Ticket ticket = link->start(Direction::kToHost, 0, 0, kBytes);
    link->join(Direction::kToHost, ticket);
    size_t count = 0;
    link->work_on_host({ticket, 0}, kBytes, [&](std::byte* host) {
      // The last byte comes last, so it is read first.
      if (host[kBytes - 1] == std::byte{value})
        count = static_cast<size_t>(std::count(host, host + kBytes, std::byte{value}));
    });
    return count;
  }

  std::string notes;
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Link> link;
};
INSTANTIATE_TEST_SUITE_P(On, GpuLink, ::testing::Values(kCUDA), device_type_name);

TEST_P(GpuLink, WorkOnTheHostWaitsForItsCopies) {
  for (const uint8_t value : {1, 2}) EXPECT_EQ(arrivals(value), kBytes);
  EXPECT_EQ(notes, "");
}

TEST_P(GpuLink, MemoryThatCannotBePinnedIsUsedAsItIs) {
  std::byte* pages = nullptr;
  link->work_on_host({}, 0, [&](std::byte* host) { pages = host; });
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
