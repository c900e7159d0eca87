// Learning-rate schedules. Each is a function of the step alone, so a resumed run needs only set_step().
#pragma once

#include <remat/nn/optim.h>

#include <functional>

namespace remat::optim {

// Sets the optimizer's rate to the one that it has now, times factor(step). The optimizer must outlive it.
class LambdaLR {
 public:
  LambdaLR(Optimizer& optimizer, std::function<double(int64_t)> factor);

  // Call it after the optimizer's.
  void step() { set_step(step_ + 1); }
  void set_step(int64_t step);
  double get_last_lr() const { return optimizer_->learning_rate(); }

 private:
  Optimizer* optimizer_;
  std::function<double(int64_t)> factor_;
  double base_rate_;
  int64_t step_ = 0;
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
