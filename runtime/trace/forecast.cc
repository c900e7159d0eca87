#include <remat/runtime/forecast.h>

#include <remat/device/bytes.h>
#include <remat/device/check.h>
#include <remat/runtime/context.h>
#include <remat/runtime/dry_scope.h>
#include <remat/runtime/modes.h>
#include <remat/runtime/trace/sweep.h>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/strip.h>

#include <ostream>

namespace remat {

using namespace internal;

namespace {

// These keep an answer to seconds, even for a network of a thousand layers.
constexpr double kPlanningEffort = 0.05;
constexpr uint64_t kRecomputationsPerOp = 2;
constexpr uint64_t kFewRecomputations = 20'000;

bool is_op(const Step::Event& event) { return event.kind == Step::Kind::kRun; }

}  // namespace

struct Forecast::State {
  std::shared_ptr<const Trace> trace;
  ReplayOptions options;
  size_t peak_bytes = 0;
  std::once_flag searched;
  size_t smallest_budget = 0;

  ReplayOptions within(size_t budget) const {
    ReplayOptions limited = options;
    limited.budget = budget;
    return limited;
  }
};

Forecast::Forecast(std::shared_ptr<const Trace> trace, const std::string& policy) : state_(std::make_shared<State>()) {
  replay(*trace, {.policy = policy, .steps = 0});  // rejects an unknown policy
  const std::vector<Step::Event>& events = trace->events.events;
  const auto ops = static_cast<uint64_t>(std::count_if(events.begin(), events.end(), is_op));
  state_->options = {.policy = policy,
                     .planning_effort = kPlanningEffort,
                     .most_recomputations = std::max(kFewRecomputations, kRecomputationsPerOp * ops)};
  state_->peak_bytes = unconstrained_peak(*trace);
  state_->trace = std::move(trace);
}

size_t Forecast::peak_bytes() const { return state_->peak_bytes; }

bool Forecast::fits(size_t budget) const { return works(*state_->trace, state_->within(budget)); }

size_t Forecast::smallest_budget() const {
  std::call_once(state_->searched, [&] {
    state_->smallest_budget = internal::smallest_budget(*state_->trace, state_->options, peak_bytes());
  });
  return state_->smallest_budget;
}

std::optional<double> Forecast::slowdown(size_t budget) const {
  return slowdown_of(*state_->trace, state_->within(budget));
}

std::vector<BudgetCost> Forecast::sweep(int percent_step) const {
  return sweep_budgets(*state_->trace, state_->options, peak_bytes(), percent_step);
}

Profile Forecast::profile(std::optional<size_t> budget) const {
  ReplayOptions options = state_->within(budget.value_or(state_->options.budget));
  options.profile = true;
  Profile profile = replay(*state_->trace, options).profile;
  profile.device = "replay";
  profile.budget_bytes = budget;
  profile.forecast = *this;
  return profile;
}

std::ostream& operator<<(std::ostream& out, const Forecast& forecast) {
  out << "peak with no budget: " << format_bytes(forecast.peak_bytes()) << " (" << forecast.peak_bytes() << " bytes)\n"
      << std::flush;
  sweep_budgets(*forecast.state_->trace, forecast.state_->options, forecast.peak_bytes(), 10, &out);
  print_smallest_budget(out, forecast.smallest_budget(), forecast.peak_bytes());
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
  require(std::any_of(events.begin(), events.end(), is_op), "dry_run: the step ran no op on ", device,
          "; move the model and the batch there");
  return {trace, replayable_policy(context->engine().policy())};
}

bool is_dry_run() { return DryScope::current() != nullptr; }

size_t parse_budget(const std::string& text, const std::function<size_t()>& peak_bytes) {
  absl::string_view share = absl::StripAsciiWhitespace(text);
  if (!absl::ConsumeSuffix(&share, "%")) return parse_bytes(text);
  double percent = 0;
  require(absl::SimpleAtod(share, &percent) && percent > 0 && percent <= 10'000, "cannot read \"", text,
          "\" as a budget; a share is a number above 0 and up to 10000, as in 40%");
  return share_of(peak_bytes(), percent);
}

}  // namespace remat
