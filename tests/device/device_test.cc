#include "support/device_test.h"

#include <numeric>
#include <unordered_set>

#if REMAT_WITH_CUDA
#include <remat/device/cuda/cuda_backend.h>
#endif

namespace remat::testing {
namespace {

TEST(Device, ParsesAndPrints) {
  for (const char* text : {"cpu", "cuda", "cpu+remat", "cuda+remat", "cuda:1", "cuda+remat:12"}) {
    EXPECT_EQ(Device(text).str(), text);
  }
  EXPECT_EQ(Device("cuda+remat:3"), Device(kCUDA, 3, true));
  EXPECT_EQ((std::unordered_set<Device>{"cuda", "cuda:0", "cuda+remat", "cpu"}).size(), 3U);
}

TEST(Device, ABadStringListsTheForms) {
  for (const char* text : {"", "gpu", "cuda:", "cuda:-1", "cuda:x", "cuda:0+remat", "remat", "cuda:99999999999"}) {
    EXPECT_ERROR(Device{text}, std::string("\"") + text + "\"", "cpu, cuda, cpu+remat, cuda+remat", ":index");
  }
}

TEST(Bytes, ParsesTheAcceptedForms) {
  EXPECT_EQ(parse_bytes("2GiB"), 2048 * kMiB);
  EXPECT_EQ(parse_bytes("2 GB"), 2'000'000'000U);
  EXPECT_EQ(parse_bytes("1.5g"), 1536 * kMiB);
  EXPECT_EQ(parse_bytes("512M"), 512 * kMiB);
  EXPECT_EQ(parse_bytes(" 3500 mib\n"), 3500 * kMiB);
  EXPECT_EQ(parse_bytes("12345"), 12345U);
  EXPECT_EQ(format_bytes(1536 * kMiB), "1.50 GiB");
}

TEST(Bytes, ABadSizeListsTheForms) {
  for (const char* text : {"", "GiB", "-1G", "1.2.3M", "2 gigs", "1.5", "1,5G", "nan", "1e9"}) {
    EXPECT_ERROR(parse_bytes(text), text, "2GiB, 2 GB, 1.5g, 512M, or plain bytes");
  }
  EXPECT_ERROR(parse_bytes("99999999999999999999T"), "too large");
}

TEST(Backend, ABadIndexIsNamed) { EXPECT_ERROR(zeros(1, {.device = "cpu+remat:1"}), "cpu+remat:1", "index"); }

TEST(Backend, WithoutAGpuTheErrorNamesTheCause) {
  if (cuda::is_available()) GTEST_SKIP() << "this machine has a GPU";
  const std::string message = error_of([] { zeros(1).to("cuda+remat"); });
  EXPECT_TRUE(has_parts(message, {"no NVIDIA driver"}) || has_parts(message, {"sees no GPU"}) ||
              has_parts(message, {"no CUDA support"}))
      << message;
  EXPECT_TRUE(has_parts(message, {"cpu+remat"}));
}

TEST(Backend, ImpossibleRequestsAreNamedOn_cuda) {
  SKIP_WITHOUT_GPU();
  const ScopedContext context("cuda+remat");
  EXPECT_ERROR(zeros(1, {.device = "cuda+remat:99"}), "no GPU with index 99");
  EXPECT_ERROR(set_budget("cuda+remat", parse_bytes("100T")), "100.00 TiB", "free on GPU 0");
  EXPECT_EQ(ones(3, {.device = "cuda+remat"}).sum().item<float>(), 3);
}

#if REMAT_WITH_CUDA
TEST(Backend, FailedCallsAreNamedOn_cuda) {
  SKIP_WITHOUT_GPU();
  const ScopedContext context(kCUDA);
  EXPECT_ERROR(context->backend().fill(nullptr, 0, 16), "cudaMemsetAsync", "cudaErrorInvalidValue");
  EXPECT_ERROR(internal::check(cudnnSetStream(nullptr, nullptr), "cudnnSetStream"), "cudnnSetStream", "BAD_PARAM");
  EXPECT_EQ(ones(3, {.device = kCUDA}).sum().item<float>(), 3);
}
#endif

class Memory : public DeviceTest {};

TEST_P(Memory, OverlappingMovesKeepTheBytes) {
  constexpr size_t kBytes = 70 * kMiB + 256;  // more than the ring that uploads pass through
  internal::Backend& backend = (*plain_context)->backend();
  backend.commit(0, 2 * kBytes);
  std::vector<uint32_t> written(kBytes / 4);
  std::iota(written.begin(), written.end(), 0);
  backend.upload(backend.base(), reinterpret_cast<const std::byte*>(written.data()), kBytes);
  size_t at = 0;
  for (const size_t to : {size_t{256}, 33 * kMiB, 33 * kMiB - 512, size_t{0}, kBytes}) {
    backend.move(backend.base() + to, backend.base() + std::exchange(at, to), kBytes);
  }
  std::vector<uint32_t> read(written.size());
  backend.download(reinterpret_cast<std::byte*>(read.data()), backend.base() + at, kBytes);
  EXPECT_TRUE(read == written);
}

TEST_P(Memory, AnOverrunIsReported) {
  Context& context = *Context::of(plain);
  context.backend().commit(0, 512);
  context.write_guard(context.address(0), 100);
  context.backend().fill(context.address(0), 0, 101);
  context.check_guard(context.address(0), 100);
  EXPECT_ERROR(context.backend().synchronize(); context.backend().raise_fault(), "wrote past the end");
}

ON_BOTH_DEVICES(Memory);

}  // namespace
}  // namespace remat::testing
