#pragma once

#include <remat/remat.h>

#include <chrono>

namespace examples {

// Prints the loss, the speed and the memory about once a second, and at the first and last step. Reading the loss
// waits for the device, so a program reads it only when a line is due.
class ProgressLine {
 public:
  ProgressLine(remat::Device device, int64_t first_step, int64_t last_step, int64_t units_per_step, std::string unit)
      : device_(device),
        first_step_(first_step),
        last_step_(last_step),
        units_per_step_(units_per_step),
        unit_(std::move(unit)),
        shown_step_(first_step) {}

  // `step` counts the steps that are done.
  bool is_due(int64_t step) const;
  // `data_seconds` is how long the program has waited for data since its start.
  void show(int64_t step, float loss, double data_seconds);

 private:
  using Clock = std::chrono::steady_clock;

  remat::Device device_;
  int64_t first_step_;
  int64_t last_step_;
  int64_t units_per_step_;
  std::string unit_;
  int64_t shown_step_;
  double shown_data_seconds_ = 0;
  double shown_busy_seconds_ = 0;  // of the device
  Clock::time_point shown_at_ = Clock::now();
};

}  // namespace examples
