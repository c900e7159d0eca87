// What would fit, and at what cost.
#pragma once

#include <remat/device/device.h>

#include <functional>
#include <memory>
#include <optional>
#include <vector>

namespace remat {

struct Profile;
namespace internal {
struct Trace;
}

struct BudgetCost {
  int percent;  // of the peak
  size_t budget_bytes;
  std::optional<double> slowdown;  // nothing if the step runs out of memory
};

// A recorded step. Each question is answered by playing it on the real engine, with no kernels. A budget counts
// as too small if the step needs more than 20,000 recomputations in it, and more than two for each op.
class Forecast {
 public:
  Forecast(std::shared_ptr<const internal::Trace> trace, const std::string& policy);

  // With nothing evicted.
  size_t peak_bytes() const;
  bool fits(size_t budget) const;
  // To a two-thousandth of the peak.
  size_t smallest_budget() const;
  // The time of a step within the budget, over its time with none; nothing if it does not fit.
  std::optional<double> slowdown(size_t budget) const;
  // From 100% of the peak down, on all cores.
  std::vector<BudgetCost> sweep(int percent_step = 10) const;
  // The account of a step within the budget. It has no shapes. Throws OutOfMemory if the step does not fit.
  Profile profile(std::optional<size_t> budget = std::nullopt) const;

  // The peak, the sweep and the smallest budget.
  friend std::ostream& operator<<(std::ostream& out, const Forecast& forecast);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

// Calls `make_step`, which builds a model and its optimizer on `device` and returns one training step, and runs that
// step twice. Tensors have shapes but no values meanwhile, so no kernel runs and no GPU is needed; a read gives zeros.
// The program's own tensors and the random generator stay as they were. `device` is cuda+remat or cpu+remat.
Forecast dry_run(Device device, const std::function<std::function<void()>()>& make_step);
// Whether this thread is in one.
bool is_dry_run();

// What parse_bytes() reads, or a share of the peak, as in "40%". `peak_bytes` is called for a share alone.
size_t parse_budget(const std::string& text, const std::function<size_t()>& peak_bytes);

}  // namespace remat
