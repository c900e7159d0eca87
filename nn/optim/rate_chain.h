#pragma once

#include <remat/nn/optim/optimizer.h>

namespace remat::internal {

// The schedules of one optimizer. Each group's rate is worked out afresh from all their factors, not scaled step by
// step, so it recovers from a factor of 0, and has the same bits however the schedules came to their steps.
class RateChain {
 public:
  // Null if the optimizer has no schedule.
  static std::shared_ptr<RateChain> find(const optim::Optimizer& optimizer);
  // The chain that the optimizer's schedules share, made to give the rates that it has now.
  static std::shared_ptr<RateChain> of(optim::Optimizer& optimizer);

  explicit RateChain(optim::Optimizer& optimizer);

  double& rate(size_t group) const;
  // Starts to drive any group that the optimizer has gained.
  void follow_groups();

  size_t add_link(double floor);
  void set_factor(size_t link, double factor);
  // For each rate that was set by hand, takes the base that would have led to it. False if none would, as with a factor
  // of 0.
  bool go_on_from_current_rates();
  void forget_rates_set_by_hand();

 private:
  struct Link {
    double factor;
    double floor;
  };
  struct GroupRate {
    double initial_base;
    double base;
    double last_given;
  };

  double rate_from(double base) const;
  void give_rate(size_t group);

  optim::Optimizer* optimizer_;
  std::vector<GroupRate> groups_;
  std::vector<Link> links_;
};

}  // namespace remat::internal
