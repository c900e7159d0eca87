#include <remat/nn/optim/schedules.h>

#include <remat/nn/optim/hyperparameters.h>

#include <numbers>

namespace remat {
namespace internal {

// The schedules of one optimizer. The rate is worked out afresh from all their factors, not scaled step by step, so it
// recovers from a factor of 0, and has the same bits however the schedules came to their steps.
class RateChain {
 public:
  // The chain that the optimizer's schedules share, made to give the rate that it has now.
  static std::shared_ptr<RateChain> of(optim::Optimizer& optimizer) {
    std::shared_ptr<RateChain> chain = optimizer.schedules_.lock();
    // A copy of an optimizer has a rate of its own.
    if (chain == nullptr || chain->optimizer_ != &optimizer || !chain->go_on_from_current_rate()) {
      optimizer.schedules_ = chain = std::make_shared<RateChain>(optimizer);
    }
    chain->initial_base_ = chain->base_;
    return chain;
  }

  explicit RateChain(optim::Optimizer& optimizer)
      : optimizer_(&optimizer), initial_base_(rate()), base_(rate()), last_given_(rate()) {}

  double rate() const { return optimizer_->learning_rate(); }

  size_t add_link(double floor) {
    links_.push_back({1, floor});
    return links_.size() - 1;
  }

  void set_factor(size_t link, double factor) {
    links_[link].factor = factor;
    optimizer_->learning_rate() = last_given_ = rate_from(base_);
  }

  // If the rate was set by hand, takes the base that would have led to it. False if none would, as with a factor of 0.
  bool go_on_from_current_rate() {
    if (rate() == last_given_) return true;
    double slope = 1;
    for (const Link& link : links_) slope *= link.factor;
    const double base = (rate() - rate_from(0)) / slope;
    if (std::isfinite(base)) base_ = base;
    return std::isfinite(base);
  }

  void forget_rates_set_by_hand() { base_ = initial_base_; }

 private:
  struct Link {
    double factor;
    double floor;
  };

  double rate_from(double rate) const {
    for (const Link& link : links_) rate = rate * link.factor + link.floor * (1 - link.factor);
    return rate;
  }

  optim::Optimizer* optimizer_;
  double initial_base_;
  double base_;
  double last_given_;
  std::vector<Link> links_;
};

}  // namespace internal

namespace optim {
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
  chain_->go_on_from_current_rate();
  chain_->set_factor(link_, factor_(++step_));
}

void LambdaLR::set_step(int64_t step) {
  require(step >= 0, "a schedule's step cannot be negative, got ", step);
  const double factor = factor_(step);
  chain_->forget_rates_set_by_hand();
  chain_->set_factor(link_, factor);
  step_ = step;
}

double LambdaLR::get_last_lr() const { return chain_->rate(); }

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

}  // namespace optim
}  // namespace remat
