#pragma once

#include <remat/nn/modules/module.h>

#include <tuple>
#include <vector>

namespace remat {
namespace internal {
class RateChain;
struct UpdateItem;
}  // namespace internal

namespace optim {

// Updates float32 parameters, all in one fused op. If step() runs out of memory, no parameter has changed.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  // Skips parameters that have no gradient.
  void step();
  void zero_grad(bool set_to_none = true) const;
  virtual double& learning_rate() = 0;
  const std::vector<Tensor>& parameters() const { return parameters_; }

  // "<parameter's index>.<name>", with PyTorch's names: step, momentum_buffer, exp_avg, exp_avg_sq. The options are
  // not part of it.
  NamedTensors state_dict() const;
  // Any error leaves the optimizer as it was.
  void load_state_dict(const NamedTensors& state);

 private:
  // Another rule needs no subclass: it updates the parameters in place, under NoGradGuard.
  friend class SGD;
  friend class Adam;
  friend class AdamW;
  friend class internal::RateChain;
  explicit Optimizer(std::vector<Tensor> parameters);

  struct State {
    int64_t step = 0;
    std::vector<Tensor> moments;
  };

  virtual std::vector<const char*> moment_names() const = 0;
  virtual void update(const std::vector<internal::UpdateItem>& items) const = 0;

  std::vector<Tensor> parameters_;
  std::vector<State> states_;
  std::weak_ptr<internal::RateChain> schedules_;
};

struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

class SGD : public Optimizer {
 public:
  explicit SGD(std::vector<Tensor> parameters, const SGDOptions& options = {});
  SGD(std::vector<Tensor> parameters, double lr) : SGD(std::move(parameters), {.lr = lr}) {}
  // May be changed between steps.
  SGDOptions& options() { return options_; }
  double& learning_rate() override { return options_.lr; }

 private:
  std::vector<const char*> moment_names() const override;
  void update(const std::vector<internal::UpdateItem>& items) const override;

  SGDOptions options_;
};

struct AdamOptions {
  double lr = 1e-3;
  std::tuple<double, double> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
};

class Adam : public Optimizer {
 public:
  explicit Adam(std::vector<Tensor> parameters, const AdamOptions& options = {});
  Adam(std::vector<Tensor> parameters, double lr) : Adam(std::move(parameters), {.lr = lr}) {}
  AdamOptions& options() { return options_; }
  double& learning_rate() override { return options_.lr; }

 private:
  std::vector<const char*> moment_names() const override;
  void update(const std::vector<internal::UpdateItem>& items) const override;

  AdamOptions options_;
};

struct AdamWOptions {
  double lr = 1e-3;
  std::tuple<double, double> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 1e-2;
};

class AdamW : public Optimizer {
 public:
  explicit AdamW(std::vector<Tensor> parameters, const AdamWOptions& options = {});
  AdamW(std::vector<Tensor> parameters, double lr) : AdamW(std::move(parameters), {.lr = lr}) {}
  AdamWOptions& options() { return options_; }
  double& learning_rate() override { return options_.lr; }

 private:
  std::vector<const char*> moment_names() const override;
  void update(const std::vector<internal::UpdateItem>& items) const override;

  AdamWOptions options_;
};

}  // namespace optim
}  // namespace remat
