// The built-in optimizers. Each updates the float32 parameters of all its groups in one fused op, so if step() runs out
// of memory, no parameter has changed.
//
// The constructors that take groups are templates only so that a braced list which fits both means plain parameters.
#pragma once

#include <remat/nn/optim/optimizer.h>

#include <tuple>

namespace remat::optim {

struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

class SGD : public Optimizer {
 public:
  template <class = void>
  explicit SGD(ParamGroups groups, const SGDOptions& defaults = {}) : Optimizer(std::move(groups), defaults) {
    require_valid_options();
  }
  explicit SGD(std::vector<Tensor> parameters, const SGDOptions& options = {});
  SGD(std::vector<Tensor> parameters, double lr) : SGD(std::move(parameters), {.lr = lr}) {}
  // The first group's. They may be changed between steps.
  SGDOptions& options() { return param_groups()[0].options<SGDOptions>(); }

 private:
  void require_valid_options() const;
  std::vector<StateShape> state_shapes(const Tensor& parameter, const OptimizerParamGroup& group) const override;
  void require_updatable(const Tensor& parameter) const override;
  void update(std::span<const ParamUpdate> updates) override;
};

struct AdamOptions {
  double lr = 1e-3;
  std::tuple<double, double> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
};

class Adam : public Optimizer {
 public:
  template <class = void>
  explicit Adam(ParamGroups groups, const AdamOptions& defaults = {}) : Optimizer(std::move(groups), defaults) {
    require_valid_options();
  }
  explicit Adam(std::vector<Tensor> parameters, const AdamOptions& options = {});
  Adam(std::vector<Tensor> parameters, double lr) : Adam(std::move(parameters), {.lr = lr}) {}
  // The first group's. They may be changed between steps.
  AdamOptions& options() { return param_groups()[0].options<AdamOptions>(); }

 private:
  void require_valid_options() const;
  std::vector<StateShape> state_shapes(const Tensor& parameter, const OptimizerParamGroup& group) const override;
  void require_updatable(const Tensor& parameter) const override;
  void update(std::span<const ParamUpdate> updates) override;
};

struct AdamWOptions {
  double lr = 1e-3;
  std::tuple<double, double> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 1e-2;
};

class AdamW : public Optimizer {
 public:
  template <class = void>
  explicit AdamW(ParamGroups groups, const AdamWOptions& defaults = {}) : Optimizer(std::move(groups), defaults) {
    require_valid_options();
  }
  explicit AdamW(std::vector<Tensor> parameters, const AdamWOptions& options = {});
  AdamW(std::vector<Tensor> parameters, double lr) : AdamW(std::move(parameters), {.lr = lr}) {}
  // The first group's. They may be changed between steps.
  AdamWOptions& options() { return param_groups()[0].options<AdamWOptions>(); }

 private:
  void require_valid_options() const;
  std::vector<StateShape> state_shapes(const Tensor& parameter, const OptimizerParamGroup& group) const override;
  void require_updatable(const Tensor& parameter) const override;
  void update(std::span<const ParamUpdate> updates) override;
};

}  // namespace remat::optim
