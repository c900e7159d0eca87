#include "training/sizing.h"

#include <absl/cleanup/cleanup.h>

#include <iostream>

#include "data/order.h"

namespace examples {
namespace {

// A dry run has to guess the libraries' workspaces and the ops' times.
constexpr size_t kMarginPercent = 5;
constexpr int64_t kLargestBatch = 1 << 20;

}  // namespace

remat::Forecast forecast_of(Run run, const MakeTask& make_task) {
  run.device = remat::Device(run.device.type(), run.device.index(), true);
  const absl::Cleanup speak_again = [output = std::cout.rdbuf(nullptr)] { std::cout.rdbuf(output); };
  return remat::dry_run(run.device, [&] {
    remat::set_policy(run.device, run.policy);
    const std::shared_ptr<Task> task = make_task(run);
    task->model->to(run.device);
    return [&run, task] {
      const remat::AutocastGuard autocast(run.precision == "bf16");
      task->step(0);
    };
  });
}

int64_t largest_batch(const Run& run, size_t budget, const MakeTask& make_task) {
  const size_t room = budget - budget / 100 * kMarginPercent;
  const auto forecast_at = [&](int64_t batch) {
    Run trial = run;
    trial.batch = batch;
    return forecast_of(trial, make_task);
  };
  const auto fits = [&](int64_t batch) {
    try {
      const remat::Forecast forecast = forecast_at(batch);
      return run.device.is_remat() ? forecast.fits(room) : forecast.peak_bytes() <= room;
    } catch (const TooFewSamples&) {
      return false;
    }
  };
  // Batch norm may need two samples.
  int64_t fitting = 2;
  if (!fits(fitting)) {
    const remat::Forecast least = forecast_at(1);
    const size_t needed = run.device.is_remat() ? least.smallest_budget() : least.peak_bytes();
    require(needed <= room, "--batch max: one sample needs ", remat::format_bytes(needed), " and a margin of ",
            kMarginPercent, "%, but the budget is ", remat::format_bytes(budget));
    return 1;
  }
  while (fitting < kLargestBatch && fits(2 * fitting)) fitting *= 2;
  // To within a sixty-fourth, which is less than the margin.
  for (int64_t step = fitting / 2, finest = std::max<int64_t>(fitting / 64, 1);
       step >= finest && fitting < kLargestBatch; step /= 2) {
    if (fits(fitting + step)) fitting += step;
  }
  return fitting;
}

}  // namespace examples
