// Float16 flushes small gradients to zero. So the loss is multiplied by a large number before the backward pass, and
// the gradients are divided by it afterwards. A step whose gradients overflowed is skipped, and the number falls.
#pragma once

#include <remat/nn/optim/optimizer.h>

#include <map>

namespace remat::amp {

struct GradScalerOptions {
  double init_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  int64_t growth_interval = 2000;  // steps in a row with no overflow
  bool enabled = true;             // if false, it scales nothing and skips no step
};

class GradScaler {
 public:
  struct State {
    double scale;
    int64_t good_steps;  // since the scale last changed
  };

  explicit GradScaler(const GradScalerOptions& options = {});

  // The result is float32.
  Tensor scale(const Tensor& loss) const;
  // For clipping: it gives the optimizer's gradients their true size, once in a step. It waits for the device.
  void unscale_(const optim::Optimizer& optimizer);
  // Unscales if that is still to do, and steps unless a gradient is not finite. Returns whether it stepped.
  bool step(optim::Optimizer& optimizer);
  // Ends a step, after all its optimizers.
  void update();

  bool is_enabled() const { return options_.enabled; }
  double get_scale() const { return is_enabled() ? state_.scale : 1; }
  State state() const { return state_; }
  void set_state(const State& state);

 private:
  struct Unscaled {
    bool is_finite;
    bool has_stepped = false;
  };

  GradScalerOptions options_;
  State state_{};
  std::map<const optim::Optimizer*, Unscaled> unscaled_;  // since the last update()
};

}  // namespace remat::amp
