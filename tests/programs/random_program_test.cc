#include "programs/random_program.h"

#include "programs/random_loop.h"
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

TEST_P(RandomPrograms, ThatLoopFitWhereverThePlainDeviceDoes) {
  LoopChecker checker(GetParam());
  for (uint64_t seed = 0; seed < static_cast<uint64_t>(repeats(GetParam() == kCPU ? 200 : 40, 2)); ++seed) {
    const std::optional<std::string> failure = checker.check(seed);
    ASSERT_FALSE(failure) << *failure;
  }
  if (is_under_compute_sanitizer()) return;
  EXPECT_GT(checker.totals().fitted_in_less, 0U);
  EXPECT_GT(checker.totals().out_of_memory, 0U);
}

ON_BOTH_DEVICES(RandomPrograms);

}  // namespace
}  // namespace remat::testing
