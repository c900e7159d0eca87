#pragma once

#include <remat/device/device.h>

#include <memory>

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

// Measures the code that runs while it exists, and waits for the device at both ends. Phases may nest or overlap.
class Phase {
 public:
  Phase(std::string name, Device device);
  Phase(const Phase&) = delete;
  Phase& operator=(const Phase&) = delete;
  // Prints the report on std::cout, unless finish() has been called or an exception is passing.
  ~Phase();

  // Ends the phase. Later calls give the same report.
  PhaseReport finish();

 private:
  class Meter;
  std::unique_ptr<Meter> meter_;
  PhaseReport report_;
  int exceptions_in_flight_;
};

}  // namespace remat
