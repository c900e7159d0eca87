#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>

namespace remat {

struct MemoryChange {
  uint64_t before_bytes = 0;
  uint64_t after_bytes = 0;
  uint64_t peak_bytes = 0;

  int64_t difference_bytes() const { return static_cast<int64_t>(after_bytes - before_bytes); }
};

struct PhaseReport {
  std::string name;
  double seconds = 0;
  MemoryChange device;  // tensors and workspaces, as the budget counts them
  MemoryChange host;    // the process's resident memory; a peak that is not the process's highest yet is sampled
};

// One line.
std::ostream& operator<<(std::ostream& out, const PhaseReport& report);

}  // namespace remat
