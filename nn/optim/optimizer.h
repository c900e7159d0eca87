#pragma once

#include <remat/nn/modules/module.h>
#include <remat/nn/optim/param_group.h>

#include <span>
#include <vector>

namespace remat {
namespace internal {
class RateChain;
class Sharding;
}  // namespace internal

namespace optim {

// A tensor that an optimizer keeps for a parameter from step to step. It starts as zeros.
struct StateShape {
  std::string name;
  Dims sizes;
  DType dtype = kFloat32;
};

// One parameter's part in a step.
struct ParamUpdate {
  Tensor parameter;
  Tensor grad;
  const NamedTensors& state;  // on the parameter's device
  const OptimizerParamGroup& group;
  int64_t step;  // of this parameter, from 1
};

// Keeps the groups and the state, which is all that schedules and checkpoints need. A subclass gives the rule: it
// overrides update(), and state_shapes() if it has state.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  // Skips parameters that have no gradient.
  void step();
  void zero_grad(bool set_to_none = true) const;
  // The first group's.
  virtual double& learning_rate() { return groups_[0].learning_rate(); }
  // Those of all the groups, in order.
  const std::vector<Tensor>& parameters() const { return parameters_; }

  std::span<OptimizerParamGroup> param_groups() { return groups_; }
  std::span<const OptimizerParamGroup> param_groups() const { return groups_; }
  // The optimizer's schedules take the group's rate as its initial one, and scale it at once.
  void add_param_group(OptimizerParamGroup group);

  // "<parameter's index>.<name>", with PyTorch's names: step, momentum_buffer, exp_avg, exp_avg_sq. With several
  // groups, "param_groups" holds their sizes. The options are not part of it.
  NamedTensors state_dict() const;
  // Any error leaves the optimizer as it was.
  void load_state_dict(const NamedTensors& state);

 protected:
  template <OptimizerOptions Options>
  Optimizer(ParamGroups groups, const Options& defaults)
      : Optimizer(std::move(groups), internal::AnyOptions(defaults)) {}

  virtual std::vector<StateShape> state_shapes(const Tensor& /*parameter*/,
                                               const OptimizerParamGroup& /*group*/) const {
    return {};
  }
  // Throws if the rule cannot update this parameter. It is called before the parameter's state is made.
  virtual void require_updatable(const Tensor& /*parameter*/) const {}
  // Writes the parameters and their state in place. It runs under NoGradGuard.
  virtual void update(std::span<const ParamUpdate> updates) = 0;

 private:
  friend class internal::RateChain;
  friend class internal::Sharding;

  struct State {
    size_t group = 0;
    int64_t step = 0;
    NamedTensors tensors{};
  };

  Optimizer(ParamGroups groups, internal::AnyOptions defaults);
  std::vector<StateShape> checked_shapes(size_t parameter) const;
  void prepare_state(size_t parameter);
  std::vector<int64_t> group_sizes() const;

  internal::AnyOptions defaults_;
  ParamGroups groups_;
  std::vector<Tensor> parameters_;
  std::vector<State> states_;  // one for each parameter
  std::weak_ptr<internal::RateChain> schedules_;
  std::shared_ptr<internal::Sharding> sharding_;
};

}  // namespace optim
}  // namespace remat
