#include "training/sizing.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_format.h>

#include <iostream>

#include "common.h"
#include "flag_values.h"

namespace examples {
namespace {

// A dry run has to guess the libraries' workspaces and the ops' times.
constexpr size_t kMarginPercent = 5;
constexpr int64_t kLargestBatch = 1 << 20;

template <class... Parts>
void require_fit(bool fits, const Parts&... message) {
  if (!fits) throw DoesNotFit(concat(message...));
}

// One step of the task, on the "+remat" form of the run's device. It prints nothing.
remat::Forecast forecast_of(Run run, const MakeTask& make_task) {
  run.device = remat::Device(run.device.type(), run.device.index(), true);
  const absl::Cleanup speak_again = [output = std::cout.rdbuf(nullptr), warnings = std::cerr.rdbuf(nullptr)] {
    std::cout.rdbuf(output);
    std::cerr.rdbuf(warnings);
  };
  return remat::dry_run(run.device, [&] {
    remat::set_policy(run.device, run.policy);
    remat::set_host_budget(run.device, run.host_budget);
    const std::shared_ptr<Task> task = make_task(run);
    task->prepare(run);
    return [&run, task] {
      const remat::AutocastGuard autocast = autocast_to(run.precision);
      remat::amp::GradScaler scaler({.enabled = run.precision == "fp16"});
      task->step(0, scaler);
    };
  });
}

// The largest that fits the budget with a margin, or that the data has samples for.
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
    require_fit(needed <= room, "--batch max: one sample needs ", remat::format_bytes(needed), " and a margin of ",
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

// A GPU's default budget is what it has free. The host needs room for the data too.
size_t default_budget(remat::Device device) {
  require(device.is_cpu() || remat::cuda::is_available(),
          "--batch max: there is no GPU to ask for its free memory; give a --budget");
  return device.is_cuda() ? remat::stats(device).budget_bytes : remat::device_info()[0].free_bytes / 2;
}

}  // namespace

std::optional<size_t> settle_batch_and_budget(Options& options, const MakeTask& make_task) {
  std::optional<size_t> budget;
  if (!options.budget.empty()) {
    budget = budget_of(options.budget, [&] {
      require(!options.largest_batch, "--batch max needs a budget in bytes, not a share of the peak");
      return forecast_of(options.run, make_task).peak_bytes();
    });
    if (options.budget.find('%') != std::string::npos)
      std::cout << "A budget of " << options.budget << " is " << remat::format_bytes(*budget) << '\n';
  }
  if (options.largest_batch) {
    if (!budget) budget = default_budget(options.run.device);
    const auto own = static_cast<double>(largest_batch(options.run, *budget, make_task));
    options.run.batch = static_cast<int64_t>(dist::all_reduce(own, dist::ReduceOp::MIN));
    std::cout << "The largest batch in " << remat::format_bytes(*budget) << " is " << *options.run.batch << '\n';
  }
  return budget;
}

void report_dry_run(const Options& options, std::optional<size_t> budget, const MakeTask& make_task) {
  const Run& run = options.run;
  std::string title;
  const remat::Forecast forecast = forecast_of(run, [&](const Run& dry) {
    std::unique_ptr<Task> task = make_task(dry);
    title = task->title(run);
    return task;
  });
  std::cout << "A dry run of " << title << ", on " << run.device << '\n' << forecast;
  if (budget) {
    require_fit(run.device.is_remat() || *budget >= forecast.peak_bytes(), "the step does not fit in ",
                remat::format_bytes(*budget), " on ", run.device, ", which evicts nothing; add +remat");
    const std::optional<double> slowdown = forecast.slowdown(*budget);
    require_fit(slowdown.has_value(), "the step does not fit in ", remat::format_bytes(*budget));
    std::cout << absl::StrFormat("slowdown in %s: %.4f\n", remat::format_bytes(*budget), slowdown.value_or(0));
  }
  if (options.profile.any()) options.profile.save(forecast.profile(budget), "A dry run of " + title);
}

}  // namespace examples
