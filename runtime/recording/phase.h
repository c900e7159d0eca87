#pragma once

#include <remat/device/device.h>
#include <remat/runtime/inspect/phase_report.h>

#include <memory>

namespace remat {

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
