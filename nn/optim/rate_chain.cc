#include <remat/nn/optim/rate_chain.h>

#include <cmath>

namespace remat::internal {

std::shared_ptr<RateChain> RateChain::find(const optim::Optimizer& optimizer) {
  const std::shared_ptr<RateChain> chain = optimizer.schedules_.lock();
  // A copy of an optimizer has rates of its own.
  return chain != nullptr && chain->optimizer_ == &optimizer ? chain : nullptr;
}

std::shared_ptr<RateChain> RateChain::of(optim::Optimizer& optimizer) {
  std::shared_ptr<RateChain> chain = find(optimizer);
  if (chain == nullptr || !chain->go_on_from_current_rates()) {
    optimizer.schedules_ = chain = std::make_shared<RateChain>(optimizer);
  }
  for (GroupRate& group : chain->groups_) group.initial_base = group.base;
  return chain;
}

RateChain::RateChain(optim::Optimizer& optimizer) : optimizer_(&optimizer) { follow_groups(); }

double& RateChain::rate(size_t group) const {
  return group == 0 ? optimizer_->learning_rate() : optimizer_->param_groups()[group].learning_rate();
}

void RateChain::follow_groups() {
  const size_t known = groups_.size();
  // An assignment to the optimizer may also have taken groups away.
  groups_.resize(optimizer_->param_groups().size());
  for (size_t i = known; i < groups_.size(); ++i) {
    groups_[i].initial_base = groups_[i].base = rate(i);
    give_rate(i);
  }
}

size_t RateChain::add_link(double floor) {
  links_.push_back({1, floor});
  return links_.size() - 1;
}

void RateChain::set_factor(size_t link, double factor) {
  follow_groups();
  links_[link].factor = factor;
  for (size_t i = 0; i < groups_.size(); ++i) give_rate(i);
}

bool RateChain::go_on_from_current_rates() {
  follow_groups();
  double slope = 1;
  for (const Link& link : links_) slope *= link.factor;
  bool all_go_on = true;
  for (size_t i = 0; i < groups_.size(); ++i) {
    if (rate(i) == groups_[i].last_given) continue;
    const double base = (rate(i) - rate_from(0)) / slope;
    if (std::isfinite(base)) groups_[i].base = base;
    all_go_on = all_go_on && std::isfinite(base);
  }
  return all_go_on;
}

void RateChain::forget_rates_set_by_hand() {
  for (GroupRate& group : groups_) group.base = group.initial_base;
}

double RateChain::rate_from(double base) const {
  for (const Link& link : links_) base = base * link.factor + link.floor * (1 - link.factor);
  return base;
}

void RateChain::give_rate(size_t group) { rate(group) = groups_[group].last_given = rate_from(groups_[group].base); }

}  // namespace remat::internal
