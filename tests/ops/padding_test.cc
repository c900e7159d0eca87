#include <remat/ops/kernel/divider.h>
#include <remat/runtime/spec/padding.h>

#include <gtest/gtest.h>

#include <algorithm>
#include <span>

namespace remat::testing {
namespace {

struct Arguments {
  int rank;
  internal::Array<internal::Divider, 8> sizes;
  bool flag;
  float scale;
};

TEST(Canonical, ZeroesThePaddingAndNothingElse) {
#ifdef __clang__
  GTEST_SKIP() << "Clang cannot clear padding";
#endif
  Arguments arguments{};
  std::ranges::fill(std::as_writable_bytes(std::span(&arguments, 1)), std::byte{1});
  const internal::Canonical<Arguments> canonical(arguments);
  const auto bytes = std::as_bytes(std::span(&canonical, 1));
  for (size_t at = 0; at < bytes.size(); ++at) {
    const bool is_padding = (at >= sizeof(int) && at < offsetof(Arguments, sizes)) ||
                            (at > offsetof(Arguments, flag) && at < offsetof(Arguments, scale));
    EXPECT_EQ(static_cast<int>(bytes[at]), is_padding ? 0 : 1) << at;
  }
}

}  // namespace
}  // namespace remat::testing
