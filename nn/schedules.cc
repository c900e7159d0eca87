#include <remat/nn/schedules.h>

#include <remat/device/check.h>

#include <cmath>
#include <numbers>

namespace remat::optim {
namespace {

using internal::require;

int64_t positive_steps(const char* what, int64_t steps) {
  require(steps > 0, what, " must be at least 1, got ", steps);
  return steps;
}

double share_done(int64_t done, int64_t all) { return static_cast<double>(done) / static_cast<double>(all); }
double falling_cosine(double progress) { return (1 + std::cos(std::numbers::pi * progress)) / 2; }

}  // namespace

LambdaLR::LambdaLR(Optimizer& optimizer, std::function<double(int64_t)> factor)
    : optimizer_(&optimizer), factor_(std::move(factor)), base_rate_(optimizer.learning_rate()) {
  require(factor_ != nullptr, "LambdaLR: the function is empty");
  set_step(0);
}

void LambdaLR::set_step(int64_t step) {
  require(step >= 0, "a schedule's step cannot be negative, got ", step);
  optimizer_->learning_rate() = base_rate_ * factor_(step);
  step_ = step;
}

StepLR::StepLR(Optimizer& optimizer, int64_t step_size, double gamma)
    : LambdaLR(optimizer, [gamma, size = positive_steps("StepLR: step_size", step_size)](int64_t step) {
        return std::pow(gamma, step / size);
      }) {}

LinearLR::LinearLR(Optimizer& optimizer, double start_factor, double end_factor, int64_t total_iters)
    : LambdaLR(optimizer, [=, total = positive_steps("LinearLR: total_iters", total_iters)](int64_t step) {
        return std::lerp(start_factor, end_factor, share_done(std::min(step, total), total));
      }) {}

CosineAnnealingLR::CosineAnnealingLR(Optimizer& optimizer, int64_t t_max, double eta_min)
    : LambdaLR(optimizer, [least = eta_min == 0 ? 0 : eta_min / optimizer.learning_rate(),
                           total = positive_steps("CosineAnnealingLR: t_max", t_max)](int64_t step) {
        return std::lerp(least, 1.0, falling_cosine(share_done(step, total)));
      }) {}

CosineWithWarmupLR::CosineWithWarmupLR(Optimizer& optimizer, int64_t warmup_steps, int64_t total_steps)
    : LambdaLR(optimizer, [warmup_steps, falling = positive_steps("CosineWithWarmupLR: total_steps less warmup_steps",
                                                                  total_steps - warmup_steps)](int64_t step) {
        return step < warmup_steps ? share_done(step, warmup_steps)
                                   : falling_cosine(share_done(std::min(step - warmup_steps, falling), falling));
      }) {}

}  // namespace remat::optim
