#include <remat/nn/optim/grad_scaler.h>

#include <remat/nn/optim/gradients.h>
#include <remat/ops/common.h>
#include <remat/ops/reduction/squares.h>

#include <cmath>

namespace remat::amp {
namespace {

using namespace internal;

// Both it and its reciprocal must be ordinary float32 numbers.
bool is_usable(double scale) { return scale >= 0x1p-126 && scale <= 0x1p126; }

}  // namespace

GradScaler::GradScaler(const GradScalerOptions& options) : options_(options) {
  require(options.growth_factor > 1, "GradScaler: growth_factor must be above 1, got ", options.growth_factor);
  require(options.backoff_factor > 0 && options.backoff_factor < 1,
          "GradScaler: backoff_factor must be between 0 and 1, got ", options.backoff_factor);
  require(options.growth_interval > 0, "GradScaler: growth_interval must be positive, got ", options.growth_interval);
  set_state({options.init_scale, 0});
}

void GradScaler::set_state(const State& state) {
  require(is_usable(state.scale), "GradScaler: the scale must be from 2^-126 to 2^126, got ", state.scale);
  require(state.good_steps >= 0, "GradScaler: good_steps cannot be negative, got ", state.good_steps);
  state_ = state;
}

Tensor GradScaler::scale(const Tensor& loss) const { return is_enabled() ? loss.to(kFloat32) * state_.scale : loss; }

void GradScaler::unscale_(const optim::Optimizer& optimizer) {
  if (!is_enabled()) return;
  require(!unscaled_.contains(&optimizer),
          "GradScaler: this optimizer's gradients are unscaled already; call update() after each step");
  for (const Tensor& parameter : optimizer.parameters()) {
    require(parameter.dtype() != kFloat16 || !parameter.grad().defined(),
            "GradScaler: a float16 gradient cannot be unscaled; keep the trained weights in float32, and use "
            "AutocastGuard(kFloat16)");
  }
  const NoGradGuard no_grad;
  Tensors squares;
  for (const Tensor& grad : present_gradients(optimizer.parameters()))
    squares.push_back(sum_of_squares(grad.mul_(1 / state_.scale)));
  unscaled_[&optimizer] = {squares.empty() || std::isfinite(stack(squares).sum().item<float>())};
}

bool GradScaler::step(optim::Optimizer& optimizer) {
  if (!is_enabled()) {
    optimizer.step();
    return true;
  }
  if (!unscaled_.contains(&optimizer)) unscale_(optimizer);
  Unscaled& unscaled = unscaled_.at(&optimizer);
  require(!unscaled.has_stepped, "GradScaler: this optimizer has stepped already; call update() after each step");
  if (unscaled.is_finite) optimizer.step();
  unscaled.has_stepped = true;
  return unscaled.is_finite;
}

void GradScaler::update() {
  if (!is_enabled()) return;
  require(!unscaled_.empty(), "GradScaler: update() needs a step() before it");
  const bool overflowed = std::ranges::any_of(unscaled_, [](const auto& entry) { return !entry.second.is_finite; });
  unscaled_.clear();
  if (!overflowed && state_.good_steps < options_.growth_interval - 1) {
    ++state_.good_steps;
    return;
  }
  const double changed = state_.scale * (overflowed ? options_.backoff_factor : options_.growth_factor);
  state_ = {is_usable(changed) ? changed : state_.scale, 0};
}

}  // namespace remat::amp
