// Learning-rate schedules. Those of one optimizer chain: each scales the rate that the ones made before it give. The
// rate is a function of their steps alone, so a resumed run needs only set_step() on each.
#pragma once

#include <remat/nn/optim/optim.h>

#include <functional>

namespace remat::optim {

// Scales the rate of each of the optimizer's groups by factor(step). The optimizer must outlive it.
class LambdaLR {
 public:
  LambdaLR(Optimizer& optimizer, std::function<double(int64_t)> factor);

  // Call it after the optimizer's. If the rate was set by hand, LambdaLR and CosineWithWarmupLR overwrite it, and the
  // others go on from it.
  void step();
  // Forgets any rate that was set by hand since the optimizer's last schedule was made.
  void set_step(int64_t step);
  // The first group's.
  double get_last_lr() const;

 protected:
  // Goes on from a rate set by hand. The factor scales the rate's distance from `floor`.
  LambdaLR(Optimizer& optimizer, double floor, std::function<double(int64_t)> factor);

 private:
  std::function<double(int64_t)> factor_;
  std::shared_ptr<internal::RateChain> chain_;
  size_t link_ = 0;
  int64_t step_ = 0;
  bool keeps_rate_set_by_hand_ = true;
};

struct StepLR : LambdaLR {
  StepLR(Optimizer& optimizer, int64_t step_size, double gamma = 0.1);
};
struct ExponentialLR : StepLR {
  ExponentialLR(Optimizer& optimizer, double gamma) : StepLR(optimizer, 1, gamma) {}
};
struct LinearLR : LambdaLR {
  explicit LinearLR(Optimizer& optimizer, double start_factor = 1.0 / 3, double end_factor = 1,
                    int64_t total_iters = 5);
};
struct CosineAnnealingLR : LambdaLR {
  CosineAnnealingLR(Optimizer& optimizer, int64_t t_max, double eta_min = 0);
};
// From 0 up to the full rate in a line, then down half a cosine to 0 at `total_steps`.
struct CosineWithWarmupLR : LambdaLR {
  CosineWithWarmupLR(Optimizer& optimizer, int64_t warmup_steps, int64_t total_steps);
};

}  // namespace remat::optim
