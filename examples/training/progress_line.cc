#include "training/progress_line.h"

#include <absl/strings/str_format.h>

#include <iostream>

namespace examples {

bool ProgressLine::is_due(int64_t step) const {
  return step == first_step_ + 1 || step == last_step_ || Clock::now() - shown_at_ >= std::chrono::seconds(1);
}

void ProgressLine::show(int64_t step, float loss) {
  const Clock::time_point now = Clock::now();
  const double seconds = std::chrono::duration<double>(now - shown_at_).count();
  const remat::Stats stats = remat::stats(device_);
  std::cout << absl::StrFormat("step %*d/%d  loss %.4f  %8.1f %s/s  peak memory %s of %s  %d evictions\n",
                               std::to_string(last_step_).size(), step, last_step_, loss,
                               static_cast<double>((step - shown_step_) * units_per_step_) / seconds, unit_,
                               remat::format_bytes(stats.peak_bytes), remat::format_bytes(stats.budget_bytes),
                               stats.evictions)
            << std::flush;
  shown_step_ = step;
  shown_at_ = now;
}

}  // namespace examples
