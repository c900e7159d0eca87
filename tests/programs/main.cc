#include <iostream>

#include "command_line.h"
#include "programs/random_program.h"

ABSL_FLAG(std::string, device, "cpu", "cpu or cuda; each program also runs on its +remat device");
ABSL_FLAG(uint64_t, first, 0, "the first seed");
ABSL_FLAG(uint64_t, count, 1000, "how many programs to run");

namespace {

int check_programs(const std::vector<std::string>& /*arguments*/) {
  remat::testing::ProgramChecker checker(remat::Device(absl::GetFlag(FLAGS_device)).type());
  for (uint64_t i = 0; i < absl::GetFlag(FLAGS_count); ++i) {
    if (const std::optional<std::string> failure = checker.check(absl::GetFlag(FLAGS_first) + i)) {
      std::cout << *failure;
      return 1;
    }
  }
  const remat::testing::ProgramTotals& totals = checker.totals();
  std::cout << totals.programs << " programs agree: " << totals.instructions << " instructions, " << totals.evictions
            << " evictions, " << totals.recomputations << " recomputations, " << totals.moves << " moves, "
            << totals.planned_ops << " ops on a plan, " << totals.out_of_memory << " out-of-memory errors caught\n";
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  return examples::run_program(
      argc, argv, {"random_programs [flags]: compares plain and remat devices on random programs.", __FILE__},
      check_programs);
}
