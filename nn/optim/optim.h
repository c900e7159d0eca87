// The built-in optimizers. Each updates the parameters of all its groups in one fused op, so if step() runs out of
// memory, no parameter has changed. SGD needs float32. The Adams also take bfloat16, which they round stochastically.
#pragma once

#include <remat/nn/optim/optimizer.h>

#include <tuple>

namespace remat {
namespace optim {

struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

struct AdamOptions {
  double lr = 1e-3;
  std::tuple<double, double> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  std::optional<DType> moment_dtype{};  // each parameter's own
};

struct AdamWOptions {
  double lr = 1e-3;
  std::tuple<double, double> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 1e-2;
  std::optional<DType> moment_dtype{};  // each parameter's own
};

}  // namespace optim

namespace internal {

// All that SGD, Adam and AdamW offer. The type of the options picks the rule.
template <class Options>
class FusedOptimizer : public optim::Optimizer {
 public:
  // A template only so that a braced list which fits both constructors means plain parameters.
  template <class = void>
  explicit FusedOptimizer(optim::ParamGroups groups, const Options& defaults = {})
      : Optimizer(std::move(groups), defaults) {
    require_valid_options();
  }
  explicit FusedOptimizer(std::vector<Tensor> parameters, const Options& options = {})
      : FusedOptimizer(optim::ParamGroups{std::move(parameters)}, options) {}
  FusedOptimizer(std::vector<Tensor> parameters, double lr)
      : FusedOptimizer(std::move(parameters), Options{.lr = lr}) {}
  // The first group's. They may be changed between steps.
  Options& options() { return param_groups()[0].template options<Options>(); }

 private:
  void require_valid_options() const;
  std::vector<optim::StateShape> state_shapes(const Tensor& parameter,
                                              const optim::OptimizerParamGroup& group) const override;
  void require_updatable(const Tensor& parameter) const override;
  void update(std::span<const optim::ParamUpdate> updates) override;
};

extern template class FusedOptimizer<optim::SGDOptions>;
extern template class FusedOptimizer<optim::AdamOptions>;
extern template class FusedOptimizer<optim::AdamWOptions>;

}  // namespace internal

namespace optim {

class SGD : public internal::FusedOptimizer<SGDOptions> {
 public:
  using FusedOptimizer::FusedOptimizer;
};

class Adam : public internal::FusedOptimizer<AdamOptions> {
 public:
  using FusedOptimizer::FusedOptimizer;
};

class AdamW : public internal::FusedOptimizer<AdamWOptions> {
 public:
  using FusedOptimizer::FusedOptimizer;
};

}  // namespace optim
}  // namespace remat
