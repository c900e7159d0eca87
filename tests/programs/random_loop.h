// Seeded random loops, which carry state, upload, fill buffers in parts, grow tensors and update by hand. Each runs on
// a plain device first. A remat device must then give the same bits, and keep to these rules:
//
// - In the plain device's peak and in a larger budget, it succeeds in at most 1.1 times the kernel time.
// - With no budget, its peak stays in proportion to the plain device's.
// - In a smaller budget it may run out of memory, but only after a bounded amount of work. Every other loop has a host
// budget there.
#pragma once

#include "programs/random_program.h"

namespace remat::testing {

struct LoopTotals {
  uint64_t loops = 0;
  uint64_t instructions = 0;
  uint64_t fitted_in_less = 0;
  uint64_t out_of_memory = 0;
  uint64_t most_work = 0;  // of one instruction
};

class LoopChecker {
 public:
  LoopChecker(DeviceType type, size_t guard_bytes);

  // Nothing if the seed's loop passes; else its seed, the broken rule, and the shrunk loop.
  std::optional<std::string> check(uint64_t seed);
  const LoopTotals& totals() const { return totals_; }

 private:
  std::optional<std::string> find_broken_rule(const RandomProgram& loop, std::vector<std::string>& listing);

  Device plain_;
  Device remat_;
  ScopedContext plain_context_;
  ScopedContext remat_context_;
  LoopTotals totals_;
};

}  // namespace remat::testing
