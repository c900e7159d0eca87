#include "training/progress_line.h"

#include <absl/strings/str_format.h>

#include <algorithm>
#include <iostream>

namespace examples {

bool ProgressLine::is_due(int64_t step) const {
  return step == first_step_ + 1 || step == last_step_ || Clock::now() - shown_at_ >= std::chrono::seconds(1);
}

void ProgressLine::show(int64_t step, float loss, double data_seconds) {
  const Clock::time_point now = Clock::now();
  const double seconds = std::chrono::duration<double>(now - shown_at_).count();
  const remat::Stats stats = remat::stats(device_);
  // Waiting costs nothing while a GPU still has work. And every run waits for its first batch.
  const double busy_seconds = static_cast<double>(stats.compute_ns + stats.recompute_ns) / 1e9;
  const double idle_seconds = seconds - (busy_seconds - shown_busy_seconds_);
  const double share_lost = std::min(data_seconds - shown_data_seconds_, idle_seconds) / seconds;
  constexpr double kWorthTelling = 0.1;
  const std::string hindrance = shown_step_ > first_step_ && share_lost >= kWorthTelling
                                    ? absl::StrFormat("  waiting for data %.0f%% of the time", 100 * share_lost)
                                    : "";
  std::cout << absl::StrFormat("step %*d/%d  loss %.4f  %8.1f %s/s  peak memory %s of %s  %d evictions%s\n",
                               std::to_string(last_step_).size(), step, last_step_, loss,
                               static_cast<double>((step - shown_step_) * units_per_step_) / seconds, unit_,
                               remat::format_bytes(stats.peak_bytes), remat::format_bytes(stats.budget_bytes),
                               stats.evictions, hindrance)
            << std::flush;
  shown_step_ = step;
  shown_data_seconds_ = data_seconds;
  shown_busy_seconds_ = busy_seconds;
  shown_at_ = now;
}

}  // namespace examples
