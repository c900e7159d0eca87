#include <remat/nn/optim/schedules.h>

#include <remat/nn/optim/hyperparameters.h>
#include <remat/nn/optim/rate_chain.h>

#include <numbers>

namespace remat::optim {
namespace {

using internal::finite_and_not_negative;
using internal::require;

int64_t positive_steps(const char* what, int64_t steps) {
  require(steps > 0, what, " must be at least 1, got ", steps);
  return steps;
}

int64_t steps_after_warmup(int64_t warmup_steps, int64_t total_steps) {
  require(warmup_steps >= 0 && warmup_steps < total_steps,
          "CosineWithWarmupLR: warmup_steps must be at least 0 and less than total_steps, got ", warmup_steps, " and ",
          total_steps);
  return total_steps - warmup_steps;
}

double share_done(int64_t done, int64_t all) { return static_cast<double>(done) / static_cast<double>(all); }
double falling_cosine(double progress) { return (1 + std::cos(std::numbers::pi * progress)) / 2; }

}  // namespace

LambdaLR::LambdaLR(Optimizer& optimizer, std::function<double(int64_t)> factor)
    : LambdaLR(optimizer, 0, std::move(factor)) {
  keeps_rate_set_by_hand_ = false;
}

LambdaLR::LambdaLR(Optimizer& optimizer, double floor, std::function<double(int64_t)> factor)
    : factor_(std::move(factor)) {
  require(factor_ != nullptr, "LambdaLR: the function is empty");
  chain_ = internal::RateChain::of(optimizer);
  link_ = chain_->add_link(floor);
  set_step(0);
}

void LambdaLR::step() {
  if (!keeps_rate_set_by_hand_) return set_step(step_ + 1);
  chain_->go_on_from_current_rates();
  chain_->set_factor(link_, factor_(++step_));
}

void LambdaLR::set_step(int64_t step) {
  require(step >= 0, "a schedule's step cannot be negative, got ", step);
  const double factor = factor_(step);
  chain_->forget_rates_set_by_hand();
  chain_->set_factor(link_, factor);
  step_ = step;
}

double LambdaLR::get_last_lr() const { return chain_->rate(0); }

StepLR::StepLR(Optimizer& optimizer, int64_t step_size, double gamma)
    : LambdaLR(optimizer, 0,
               [decay = finite_and_not_negative("StepLR or ExponentialLR", "gamma", gamma),
                size = positive_steps("StepLR: step_size", step_size)](int64_t step) {
                 return std::pow(decay, step / size);
               }) {}

LinearLR::LinearLR(Optimizer& optimizer, double start_factor, double end_factor, int64_t total_iters)
    : LambdaLR(optimizer, 0,
               [start = finite_and_not_negative("LinearLR", "start_factor", start_factor),
                end = finite_and_not_negative("LinearLR", "end_factor", end_factor),
                total = positive_steps("LinearLR: total_iters", total_iters)](int64_t step) {
                 return std::lerp(start, end, share_done(std::min(step, total), total));
               }) {}

CosineAnnealingLR::CosineAnnealingLR(Optimizer& optimizer, int64_t t_max, double eta_min)
    : LambdaLR(optimizer, finite_and_not_negative("CosineAnnealingLR", "eta_min", eta_min),
               [total = positive_steps("CosineAnnealingLR: t_max", t_max)](int64_t step) {
                 return falling_cosine(share_done(step, total));
               }) {}

CosineWithWarmupLR::CosineWithWarmupLR(Optimizer& optimizer, int64_t warmup_steps, int64_t total_steps)
    : LambdaLR(optimizer, [warmup_steps, falling = steps_after_warmup(warmup_steps, total_steps)](int64_t step) {
        return step < warmup_steps ? share_done(step, warmup_steps)
                                   : falling_cosine(share_done(std::min(step - warmup_steps, falling), falling));
      }) {}

}  // namespace remat::optim
