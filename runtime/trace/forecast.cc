#include <remat/runtime/forecast.h>

#include <remat/device/bytes.h>
#include <remat/device/check.h>
#include <remat/runtime/context.h>
#include <remat/runtime/dry_scope.h>
#include <remat/runtime/modes.h>
#include <remat/runtime/trace/sweep.h>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/numbers.h>

#include <ostream>

namespace remat {

using namespace internal;

Forecast::Forecast(std::shared_ptr<const Trace> trace, std::string policy, double effort)
    : trace_(std::move(trace)), policy_(std::move(policy)), effort_(effort), peak_bytes_(unconstrained_peak(*trace_)) {
  replay(*trace_, {.policy = policy_, .steps = 0});  // rejects an unknown policy
}

bool Forecast::fits(size_t budget) const { return budget >= peak_bytes_ || works_in(*trace_, policy_, budget); }

size_t Forecast::smallest_budget() const { return internal::smallest_budget(*trace_, policy_, peak_bytes_); }

std::optional<double> Forecast::slowdown(size_t budget) const {
  return slowdown_of(*trace_, {.budget = budget, .policy = policy_, .planning_effort = effort_});
}

std::vector<BudgetCost> Forecast::sweep(int percent_step) const {
  return sweep_budgets(*trace_, {.policy = policy_, .planning_effort = effort_}, peak_bytes_, percent_step);
}

Profile Forecast::profile(std::optional<size_t> budget) const {
  ReplayOptions options{.policy = policy_, .planning_effort = effort_, .profile = true};
  options.budget = budget.value_or(options.budget);
  Profile profile = replay(*trace_, options).profile;
  profile.device = "a replay";
  profile.budget_bytes = budget;
  profile.forecast = *this;
  return profile;
}

std::ostream& operator<<(std::ostream& out, const Forecast& forecast) {
  out << "peak with no budget: " << format_bytes(forecast.peak_bytes()) << " (" << forecast.peak_bytes() << " bytes)\n"
      << std::flush;
  print_sweep(out, forecast.sweep(), forecast.smallest_budget(), forecast.peak_bytes());
  return out;
}

Forecast dry_run(Device device, const std::function<std::function<void()>()>& make_step) {
  require(device.is_remat(), "dry_run: needs cuda+remat or cpu+remat, got ", device);
  DryScope scope;
  const absl::Cleanup restore_generator = [state = get_rng_state()] { set_rng_state(state); };
  const std::shared_ptr<Context> context = scope.stand_in_for(device);
  const std::function<void()> step = make_step();
  require(step != nullptr, "dry_run: make_step returned no function");
  step();  // the optimizer makes its state
  TraceRecorder recorder(context->engine(), true);
  step();
  const auto trace = std::make_shared<Trace>(recorder.trace([](uint64_t /*signature*/) { return std::nullopt; }));
  const std::vector<Step::Event>& events = trace->events.events;
  require(std::any_of(events.begin(), events.end(), [](const Step::Event& e) { return e.kind == Step::Kind::kRun; }),
          "dry_run: the step ran no op on ", device, "; move the model and the batch there");
  const std::string& policy = context->engine().policy();
  return {trace, policy == "custom" ? "dtr" : policy};
}

bool is_dry_run() { return DryScope::current() != nullptr; }

size_t parse_budget(const std::string& text, const std::function<size_t()>& peak_bytes) {
  if (!text.ends_with('%')) return parse_bytes(text);
  double percent = 0;
  require(absl::SimpleAtod(text.substr(0, text.size() - 1), &percent) && percent > 0 && percent <= 10'000,
          "cannot read \"", text, "\" as a budget; a share is a number above 0 and up to 10000, as in 40%");
  return share_of(peak_bytes(), percent);
}

}  // namespace remat
