#include "programs/random_program.h"

#include "support/device_test.h"

namespace remat::testing {
namespace {

class RandomPrograms : public DeviceTest {};

TEST_P(RandomPrograms, GiveTheSameBitsOnBothDevices) {
  ProgramChecker checker(GetParam());
  for (uint64_t seed = 0; seed < static_cast<uint64_t>(repeats(GetParam() == kCPU ? 400 : 40, 4)); ++seed) {
    const std::optional<std::string> failure = checker.check(seed);
    ASSERT_FALSE(failure) << *failure;
  }
  const ProgramTotals& totals = checker.totals();
  EXPECT_GT(std::min({totals.recomputations, totals.moves, totals.out_of_memory, totals.preserved_bytes}), 0U);
  EXPECT_TRUE(totals.planned_ops > 0 || GetParam() == kCUDA);
}

ON_BOTH_DEVICES(RandomPrograms);

}  // namespace
}  // namespace remat::testing
